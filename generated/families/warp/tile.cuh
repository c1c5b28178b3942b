// A Tile is a matrix of 16-bit elements in shared memory. It lies in panels of 64 columns, whose 128-byte rows are
// swizzled in 16-byte chunks. The atom supplies swizzle(row), so that the eight rows which it reads together lie in
// different banks.
#pragma once

#include "../../ptx/memory.cuh"

DEVICE int swizzle(int row);

template <int ROW_COUNT, int COLUMNS>
struct Tile {
  static constexpr int ROWS = ROW_COUNT;
  static constexpr int PANELS = (COLUMNS + 63) / 64;

  char panel[PANELS][ROWS * 128];

  // Returns the address of chunk lane_chunk + step of row lane_row + row_step. Only lane_row and lane_chunk may vary
  // between lanes, they must share no bits with the steps, and lane_chunk must be below 8. Each unrolled step then
  // costs one XOR and a constant offset.
  DEVICE char* chunk(int lane_row, int lane_chunk, int row_step, int step) {
    return at(offset_of(lane_row, lane_chunk), row_step, step);
  }

  // These are the two halves of chunk(). A caller may add a byte within the chunk to the lane's offset.
  DEVICE static u32 offset_of(int lane_row, int lane_chunk) {
    return lane_row * 128 + (lane_chunk ^ swizzle(lane_row)) * 16;
  }
  DEVICE char* at(u32 lane_offset, int row_step, int step) {
    const u32 twist = (step % 8 ^ swizzle(row_step)) * 16;
    return &panel[0][0] + (lane_offset ^ twist) + (step / 8 * ROWS + row_step) * 128;
  }
};
