// A summary holds the least and greatest element of stretches of an input, so that a lookup such as document[q] has
// bounds over a tile. A launch of its own makes it before each attention, and its size does not grow with the input.
//
// The input's memory is cut into at most LEAVES "leaves" of 2^leaf_log2 elements. Level 0 has the bounds of each leaf,
// and each later level those of pairs of the level before.
#pragma once

#include "bounds.cuh"

namespace functions {

constexpr int LEAVES = 32768, SUMMARY_LEVELS = 11, SUMMARY_THREADS = 1 << (SUMMARY_LEVELS - 1);

struct Summary {
  int* words;  // pairs of low and high
  int leaf_log2;

  DEVICE Bounds& at(int level, int index) const {
    return reinterpret_cast<Bounds*>(words)[2 * LEAVES - (2 * LEAVES >> level) + index];
  }

  // Returns bounds of the elements at these offsets, from at most four nodes of one level.
  DEVICE Bounds over(Bounds offsets) const {
    const int first = offsets.low >> leaf_log2, last = offsets.high >> leaf_log2;
    // The exponent of a float gives the log2 of the distance. One level below that, it spans about four nodes.
    int level = max(static_cast<int>(bits_from_float(static_cast<float>(last - first)) >> 23) - 128, 0);
    level += (last >> level) - (first >> level) > 3;
    if (level >= SUMMARY_LEVELS) return any_int();
    Bounds found = at(level, last >> level);
    UNROLL
    for (int n = 0; n < 3; n++) found = joined(found, at(level, min((first >> level) + n, last >> level)));
    return found;
  }

  // Each CTA fills every level for its own leaves. A leaf past the end repeats the last element.
  template <class Item>
  DEVICE void fill(const Item* items, int last_offset, bool is_bool) const {
    const int leaf = cta_index() * SUMMARY_THREADS + thread_index();
    const i64 first = min(i64{leaf} << leaf_log2, i64{last_offset});
    Bounds own(MOST_INT, LEAST_INT);
    for (i64 i = first; i < first + (1 << leaf_log2) && i <= last_offset; i++) {
      own = joined(own, is_bool ? items[i] != 0 : saturated(items[i]));
    }
    at(0, leaf) = own;
    for (int level = 1; level < SUMMARY_LEVELS; level++) {
      sync_cta();
      const int node = leaf >> level;
      if (node << level == leaf) at(level, node) = joined(at(level - 1, 2 * node), at(level - 1, 2 * node + 1));
    }
  }
};

// Returns the offsets that a range of indices reaches along one axis. A range that holds both signs wraps around.
DEVICE Bounds offsets_of(Bounds index, int size, int stride) {
  const bool wraps = index.low < 0 && index.high >= 0;
  return {wraps ? 0 : index_within(index.low, size) * stride,
          (wraps ? size - 1 : index_within(index.high, size)) * stride};
}

}  // namespace functions
