// Filter: a prepared mask. It tests the band too, so a schedule can treat every block as full.
#pragma once

#include "cells.cuh"
#include "work.cuh"

DEVICE Plane plane_of(const Arguments& args, const Work& work, int head) {
  return {args, work.sequence.batch * args.batch_planes + head / args.plane_heads};
}

DEVICE bool is_seen(const Arguments& args, const Work& work, u32 key) {
  return plane_of(args, work, work.head).seen()[min(key, static_cast<u32>(args.kv_len - 1)) / 32] >> key % 32 & 1;
}

template <class Side, class Where>
class CustomMask {
  using Scores = typename Where::Scores;
  static_assert(CELL % Side::TILE == 0 && CELL % Side::BLOCK == 0, "tiles and blocks must lie within one cell");

 public:
  DEVICE CustomMask(const Arguments& args, const Work& work, const Where& place) {
    const u32 own_cell = static_cast<u32>(work.row) / CELL, first = place.first_column;
    const Plane plane = plane_of(args, work, place.head(work, 0));
    pattern = Side::OF_KEYS ? plane.pattern_of(first / CELL, own_cell) : plane.pattern_of(own_cell, first / CELL);
    const auto band = band_of<Side>(args, work);
    UNROLL
    for (int r = 0; r < Scores::ROWS; r++) {
      const u32* const row = Plane::pattern(args, pattern).bits[Side::OF_KEYS][place.rows[r] % CELL];
      words[r] = *reinterpret_cast<const Words*>(row + first % CELL / 32);
      begins[r] = band.begin(place.rows[r]) - place.first_column;
      ends[r] = band.end(place.rows[r]) - place.first_column;
    }
    shift = Side::BLOCK < 32 ? first % 32 : 0;
  }

  DEVICE bool is_mixed() const {
    bool mixed = pattern != FULL_PATTERN;
    UNROLL
    for (int r = 0; r < Scores::ROWS; r++) mixed |= begins[r] > 0 || ends[r] < Side::BLOCK;
    return any_lane(mixed);
  }

  DEVICE bool hides(int i) const {
    const int r = Scores::row_of(i), w = Scores::column_of(i) / 32;
    const u32 in_band = low_bits(ends[r] - 32 * w) & ~low_bits(begins[r] - 32 * w);
    return !Where::bit(words[r].word[w] >> shift & in_band, i);
  }

 private:
  struct alignas(4 * Where::WORDS) Words {
    u32 word[Where::WORDS];
  };

  Words words[Scores::ROWS];
  int begins[Scores::ROWS], ends[Scores::ROWS];
  int pattern, shift;
};
