// A Row is one thread's share of an accumulator that it has loaded from tensor memory: adjacent columns of a single
// row. It has the interface of core/fragment.cuh, so the features and the epilogue take it as they take a Fragment.
#pragma once

#include "../../ptx/tcgen05.cuh"
#include "../../ptx/wgmma.cuh"

template <int COLUMNS>
struct Row {
  static constexpr int ROWS = 1, WIDTH = COLUMNS, COUNT = COLUMNS;
  static constexpr bool IS_IN_QUADS = false;

  float value[COUNT];

  DEVICE static constexpr int row_of(int /*i*/) { return 0; }
  DEVICE static constexpr int column_of(int i) { return i; }
  DEVICE static int row(int /*r*/) { return lane_index(); }
  DEVICE static constexpr int first_column() { return 0; }

  // The whole warp calls this, with the address of its first lane.
  DEVICE void load(u32 address) {
    UNROLL
    for (int i = 0; i < COLUMNS; i += 32) tensor_load(address + i, &value[i]);
    tensor_wait_loads();
    pin(value);
  }
};
