// The blocks of a tile's band that a mask function may show. Work keeps them, and path_shown.cuh finds them.
#pragma once

#include "../../core/span.cuh"

// The band's blocks from `first` to `end` are cut into at most 64 groups of 2^group_log2, and each group has two bits.
// So a tile needs 24 bytes at any length, and within 64 blocks it skips single ones.
struct ShownBlocks {
  u64 groups;       // the groups that are walked
  u64 full_groups;  // those in which the mask shows every score
  u32 first : 27, group_log2 : 5;
  u32 end : 31, has_gaps : 1;  // without gaps, every block from `first` to `end` is walked

  DEVICE bool is_full(u32 block) const { return full_groups >> ((block - first) >> group_log2) & 1; }

  // Returns how many walked blocks come before this block of the band.
  DEVICE int count_before(int block) const {
    const u32 offset = clamp(block, first, end) - first, group = offset >> group_log2;
    const u64 later = group < 64 ? groups >> group : 0;
    const u32 within = later & 1 ? offset - (group << group_log2) : 0;
    return static_cast<int>(((count_of(groups) - count_of(later)) << group_log2) + within);
  }

  // Moves `first` and `end` to the outermost groups that are walked.
  DEVICE void trim() {
    const u32 leading = count_of(~groups & (groups - 1));
    groups >>= leading, full_groups >>= leading, first += leading << group_log2;
    has_gaps = (groups & (groups + 1)) != 0;
    end = nth(count_before(end) - 1) + 1;
  }

  // Returns the block of the band that is walked n-th. Gaps call for a binary search among the bits.
  DEVICE int nth(u32 n) const {
    if (!has_gaps) return static_cast<int>(first + n);
    const u32 in_low_word = count_bits(static_cast<u32>(groups));
    u32 rank = n >> group_log2, group = rank < in_low_word ? 0 : 32;
    u32 word = static_cast<u32>(groups >> group);
    rank -= group ? in_low_word : 0;
    UNROLL
    for (u32 half = 16; half; half /= 2) {
      const u32 below = count_bits(word << (32 - half));
      if (rank >= below) rank -= below, group += half, word >>= half;
    }
    return static_cast<int>(first + (group << group_log2) + (n & ((1u << group_log2) - 1)));
  }

 private:
  DEVICE static u32 count_of(u64 bits) {
    return count_bits(static_cast<u32>(bits)) + count_bits(static_cast<u32>(bits >> 32));
  }
};

struct Skips {
  ShownBlocks shown;
};
