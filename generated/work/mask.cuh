// Causal and sliding-window masks: which columns each row sees, which blocks of columns a run of rows must walk, and
// which scores in them are hidden. Rows are queries and columns are keys, or the reverse once the mask is transposed.
#pragma once

#include "../core/fragment.cuh"
#include "../core/span.cuh"

// The blocks that a run of rows sees, [begin, end), numbered from the tile's first. Those in [first_full, end_full) are
// "full", or wholly visible. The others are "mixed", and need masking.
struct alignas(16) Blocks {
  int begin, first_full, end_full, end;

  DEVICE bool has(int block) const { return block >= begin && block < end; }
  DEVICE bool is_full(int block) const { return block >= first_full && block < end_full; }
  DEVICE void mix_all() { first_full = end_full = 0; }

  // Narrows these to the `count` blocks from `first`, and numbers them from there. One block always remains.
  DEVICE void keep(int first, int count) {
    end = clamp(end - first, 1, count), begin = clamp(begin - first, 0, end - 1);
    first_full -= first, end_full = min(end_full - first, end);
  }
};

DEVICE Blocks uniform(const Blocks& b) {
  return {uniform(b.begin), uniform(b.first_full), uniform(b.end_full), uniform(b.end)};
}

DEVICE u32 low_bits(int count) { return static_cast<u32>((u64{1} << clamp(count, 0, 32)) - 1); }

// The diagonal band of visible scores: row i sees columns i + lower to i + upper. Unmasked attention has neither bound,
// and causal attention only the upper.
template <bool LOWER, bool UPPER>
struct Band {
  static constexpr bool HAS_LOWER = LOWER, HAS_UPPER = UPPER;

  int rows, columns, lower, upper;

  DEVICE Band<HAS_UPPER, HAS_LOWER> transposed() const { return {columns, rows, -upper, -lower}; }

  DEVICE int begin(int row) const { return HAS_LOWER ? max(min(row + lower, columns), 0) : 0; }
  DEVICE int end(int row) const { return HAS_UPPER ? max(min(row + upper + 1, columns), 0) : columns; }

  // Returns the column at which a tile's first block begins. It need not be aligned, so earlier columns are never read.
  DEVICE int origin(int tile_row) const { return begin(max(tile_row, 0)); }

  // Rows that see nothing, or lie outside the sequence, still walk one block, so no schedule has an empty case.
  template <int BLOCK>
  DEVICE Blocks blocks(int origin, int first_row, int row_count) const {
    const int end_row = min(first_row + row_count, rows);
    const bool inside = end_row > max(first_row, 0);
    const auto past_origin = [&](int column) -> u32 { return HAS_LOWER ? max(column - origin, 0) : column; };
    const u32 least = past_origin(end(first_row)), most = inside ? past_origin(end(end_row - 1)) : 0;
    Blocks seen = {0, 0, static_cast<int>(min(least, most) / BLOCK),
                   static_cast<int>(max((most + BLOCK - 1) / BLOCK, 1u))};
    if (HAS_LOWER) {
      seen.begin = min(static_cast<int>(past_origin(begin(first_row)) / BLOCK), seen.end - 1);
      seen.first_full = min(static_cast<int>((past_origin(begin(end_row - 1)) + BLOCK - 1) / BLOCK), seen.end_full);
    }
    return seen;
  }

  // Blocks before untested_end can run in a loop with no masking code, and tests_as_mixed says which later ones to
  // mask. Under a lower bound the first blocks are mixed, so that loop is empty.
  DEVICE static int untested_end(const Blocks& blocks) { return HAS_LOWER ? 0 : blocks.end_full; }
  DEVICE static bool tests_as_mixed(const Blocks& blocks, int block) { return !HAS_LOWER || !blocks.is_full(block); }

  // Tells which of a fragment's values the band hides. Select -inf on it rather than adding -inf, so that a NaN in a
  // hidden key stays hidden.
  template <class Scores>
  struct Visible {
    int begins[Scores::ROWS], ends[Scores::ROWS];

    DEVICE bool hides(int i) const {
      const int column = Scores::column_of(i), r = Scores::row_of(i);
      if (!HAS_LOWER) return column >= ends[r];
      const int word = column / 32 * 32;  // as a bit mask, two bounds cost one test
      return !(low_bits(ends[r] - word) & ~low_bits(begins[r] - word) & 1u << column % 32);
    }
  };

  template <class Scores, bool OF_KEYS>
  DEVICE Visible<Scores> visible(const Place<Scores, OF_KEYS>& place) const {
    Visible<Scores> found;
    UNROLL
    for (int r = 0; r < Scores::ROWS; r++) {
      found.begins[r] = begin(place.rows[r]) - place.first_column - Scores::first_column();
      found.ends[r] = end(place.rows[r]) - place.first_column - Scores::first_column();
    }
    return found;
  }
};

// A Side says what a CTA owns and what it walks: a tile of queries and blocks of keys, or (OF_KEYS) the reverse.
template <class Mask, int TILE_ROWS, int BLOCK_COLUMNS, bool KEYS>
struct SideOf {
  static constexpr int TILE = TILE_ROWS, BLOCK = BLOCK_COLUMNS;
  static constexpr bool OF_KEYS = KEYS, IS_WINDOW = Mask::HAS_LOWER;

  DEVICE static auto band(const Lengths& lengths) {
    const Mask mask = {lengths.q_len, lengths.kv_len, lengths.lower, lengths.upper};
    if constexpr (OF_KEYS) {
      return mask.transposed();
    } else {
      return mask;
    }
  }
};
