// A matrix of 16-bit elements in shared memory, as TMA writes it and wgmma reads it: panels of 64 columns,
// whose 128-byte rows are swizzled in 16-byte chunks. TMA fills the columns past the tensor's with zeros.
#pragma once

#include "../contracts/box.cuh"
#include "../ptx/matrix.cuh"
#include "../ptx/memory.cuh"

template <int ROWS, int COLUMNS>
struct Tile {
  static constexpr int PANELS = (COLUMNS + 63) / 64;
  static constexpr int PANEL_BYTES = ROWS * 128;

  char panel[PANELS][PANEL_BYTES];  // must start on a multiple of 1024

  DEVICE void load(Barrier& full, const TensorMap& map, int token, int head, const Span& span) {
    full.arrive_expecting(sizeof(panel));
    UNROLL
    for (int i = 0; i < PANELS; i++) load_box(panel[i], full, map, 64 * i, token, head, span);
  }

  // As many as the map's box has. The barrier must expect them.
  DEVICE void load_rows(Barrier& full, const TensorMap& map, int row, const Slot& first, int head) {
    UNROLL
    for (int i = 0; i < PANELS; i++) tma_load(&panel[i][row * 128], full, map, 64 * i, first.token, head, first.page);
  }

  DEVICE static void prefetch(const TensorMap& map, int token, int head, const Span& span) {
    UNROLL
    for (int i = 0; i < PANELS; i++) prefetch_box(map, 64 * i, token, head, span);
  }

  DEVICE void store(const TensorMap& map, int token, int head, const Span& span) const {
    UNROLL
    for (int i = 0; i < PANELS; i++) store_box(panel[i], map, 64 * i, token, head, span);
  }

  // A warp writes its 16 rows. pair(i) holds values 2i and 2i + 1 of its fragment.
  template <class Pair>
  DEVICE void write_rows(int first_row, Pair pair) {
    const u32 lane = lane_index(), row_offset = (first_row + lane % 16) * 128 + lane % 8 * 16;
    const auto chunk = [&](int i, u32 next) { return &panel[i / 8][row_offset ^ next * 16 ^ i % 8 * 16]; };
    UNROLL
    for (int i = 0; i < COLUMNS / 16; i++) {
      store_matrices(chunk(2 * i, lane / 16), pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3));
    }
    if (COLUMNS % 16) store_matrices(chunk(COLUMNS / 8 - 1, 0), pair(COLUMNS / 4 - 2), pair(COLUMNS / 4 - 1));
  }

  DEVICE void clear_row(int row) {
    NO_UNROLL
    for (int i = 0; i < 8 * PANELS; i++) store_shared(&panel[i / 8][row * 128 + i % 8 * 16], Chunk{});
  }

  // wgmma descriptors of columns [16 step, 16 step + 16), and of those rows.
  DEVICE u64 columns(int step) const { return descriptor(step / 4 * PANEL_BYTES + step % 4 * 32, 16); }
  DEVICE u64 rows(int step, int first_panel = 0) const {
    return descriptor(first_panel * PANEL_BYTES + step * 16 * 128, PANEL_BYTES);
  }

 private:
  // Fields count 16 bytes. The high word says: 128-byte swizzle, and 1024 bytes from 8 rows to the next 8.
  DEVICE u64 descriptor(u32 offset, u32 panel_stride) const {
    const u32 low = (shared_address(this) / 16 | panel_stride / 16 << 16) + offset / 16;
    return u64{0x40000040} << 32 | low;
  }
};
