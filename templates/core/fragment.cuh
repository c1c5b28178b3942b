// A Fragment is one thread's share of a warp's (16 * SLABS) x COLUMNS accumulator, in the MMA layout from Turing on.
// SLABS counts groups of 16 rows. In each group a thread holds two rows, 8 apart, and two adjacent columns of every 8.
// Four lanes (a quad) share a row.
#pragma once

#include "../ptx/math.cuh"

template <int COLUMNS, int SLABS = 1>
struct Fragment {
  static constexpr int ROWS = 2 * SLABS, WIDTH = COLUMNS;
  static constexpr int COUNT = SLABS * COLUMNS / 2;
  static constexpr bool IS_IN_QUADS = true;  // whether a fragment type has the layout above

  float value[COUNT];

  // value[i] lies in row(row_of(i)), at first_column() + column_of(i). Values 2i and 2i + 1 share a row.
  DEVICE static constexpr int row_of(int i) { return i / (COLUMNS / 2) * 2 + i / 2 % 2; }
  DEVICE static constexpr int column_of(int i) { return i % (COLUMNS / 2) / 4 * 8 + i % 2; }
  DEVICE static int row(int r) { return lane_index() / 4 + 8 * r; }
  DEVICE static int first_column() { return lane_index() % 4 * 2; }

  // Returns the four accumulators of the 16 x 8 MMA tile at this group of 16 rows and this column.
  DEVICE float* columns(int slab, int column) { return &value[(slab * COLUMNS + column) / 2]; }

  DEVICE static float max_across_row(float x) {
    x = fmaxf(x, shuffle_xor(x, 1));
    return fmaxf(x, shuffle_xor(x, 2));
  }

  DEVICE static float sum_across_row(float x) {
    x += shuffle_xor(x, 1);
    return x + shuffle_xor(x, 2);
  }
};

// A Fragment rounded to Element, two values to a register. Pairs 4k to 4k + 3 are the A operand of step k of the next
// GEMM.
template <class Element, int COLUMNS, int SLABS = 1>
struct PackedFragment {
  u32 pair[SLABS * COLUMNS / 4];

  DEVICE void set_pair(int i, float low, float high) { pair[i] = Element::pack(low, high); }
  DEVICE void keep_pair(int i, bool low, bool high) { pair[i] &= (low ? 0xffffu : 0u) | (high ? 0xffff0000u : 0u); }
};

// The query, key and head of each value in a warp's fragment of scores. Rows are keys if OF_KEYS, and else queries.
template <class Values, bool KEYS = false>
struct Place {
  using Scores = Values;
  static constexpr bool OF_KEYS = KEYS;
  static constexpr int WORDS = (Scores::WIDTH + 31) / 32;  // 32-bit words in a mask with a bit for each column

  int rows[Scores::ROWS];
  int members[Scores::ROWS];  // each row's query head, relative to work.head
  int first_column;

  DEVICE Place(int first_row, int first_column, int member = 0) : first_column(first_column) {
    UNROLL
    for (int r = 0; r < Scores::ROWS; r++) rows[r] = first_row + Scores::row(r), members[r] = member;
  }

  DEVICE int column(int i) const { return first_column + Scores::first_column() + Scores::column_of(i); }
  DEVICE int query(int i) const { return OF_KEYS ? column(i) : rows[Scores::row_of(i)]; }
  DEVICE int key(int i) const { return OF_KEYS ? rows[Scores::row_of(i)] : column(i); }

  template <class AnyWork>
  DEVICE int head(const AnyWork& work, int r) const {
    return work.head + members[r];
  }

  // Whether the kernel has loaded the block's bias itself. One that does overrides this (tma/load_bias.cuh).
  template <class Pairs>
  DEVICE static bool gives_bias(Pairs& /*pairs*/) {
    return false;
  }

  // Returns value i's bit of a mask over the columns. `word` must be the mask's word column_of(i) / 32.
  DEVICE static bool bit(u32 word, int i) { return word >> Scores::first_column() & 1u << Scores::column_of(i) % 32; }
};
