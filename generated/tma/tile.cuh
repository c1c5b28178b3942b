// A matrix of 16-bit elements in shared memory, as TMA writes it and wgmma reads it: panels of 64 columns,
// whose 128-byte rows are swizzled in 16-byte chunks. TMA fills the columns past the tensor's with zeros.
#pragma once

#include "../core/box.cuh"
#include "../ptx/cluster.cuh"
#include "../ptx/matrix.cuh"
#include "../ptx/memory.cuh"

template <int ROWS, int COLUMNS>
struct Tile {
  static constexpr int PANELS = (COLUMNS + 63) / 64;
  static constexpr int PANEL_BYTES = ROWS * 128;

  char panel[PANELS][PANEL_BYTES];  // must start on a multiple of 1024

  // Starts the TMA load of ROWS tokens of a sequence, from `token` on. It counts as one arrival at `full`.
  DEVICE void load(Barrier& full, const TensorMap& map, int token, int head, const Span& span, int channel = 0) {
    full.arrive_expecting(sizeof(panel));
    UNROLL
    for (int i = 0; i < PANELS; i++) Box<>{token, head, span}.load(panel[i], full, map, channel + 64 * i);
  }

  // Multicasts this CTA's half of the rows to both CTAs of a cluster. The map's box has ROWS / 2 rows. `full` expects
  // the whole tile, since the partner sends the other half.
  DEVICE void load_half(Barrier& full, const TensorMap& map, int token, int head, int batch, int channel) {
    const int row = cta_index() % 2 * (ROWS / 2);
    full.arrive_expecting(sizeof(panel));
    UNROLL
    for (int i = 0; i < PANELS; i++)
      tma_multicast(&panel[i][row * 128], full, map, channel + 64 * i, token + row, head, batch);
  }

  // Loads as many rows as the map's box has, into `row` onwards. The caller must have told `full` to expect the bytes.
  DEVICE void load_rows(Barrier& full, const TensorMap& map, int row, const Slot& first, int head, int channel,
                        bool is_read_once) {
    UNROLL
    for (int i = 0; i < PANELS; i++)
      tma_load(&panel[i][row * 128], full, map, channel + 64 * i, first.token, head, first.page, is_read_once);
  }

  DEVICE static void prefetch_rows(const TensorMap& map, const Slot& first, int head, int channel) {
    UNROLL
    for (int i = 0; i < PANELS; i++) tma_prefetch(map, channel + 64 * i, first.token, head, first.page);
  }

  // Prefetches a tile of a dense batch into L2.
  DEVICE static void prefetch(const TensorMap& map, int token, int head, const Span& span) {
    UNROLL
    for (int i = 0; !PACKED && i < PANELS; i++) Box<>{token, head, span}.prefetch(map, 64 * i);
  }

  // Writes a warp's 16 rows by stmatrix. pair(i) returns values 2i and 2i + 1 of its Fragment, packed.
  template <class Pair>
  DEVICE void write_rows(int first_row, Pair pair) {
    // Every chunk's address derives from one 32-bit address, since pointers would each take a register.
    const auto chunk = [&](int i, u32 next) {
      return ((shared_address(panel) + lane_offset(first_row, 0, next)) ^ i % 8 * 16) + i / 8 * PANEL_BYTES;
    };
    UNROLL
    for (int i = 0; i < COLUMNS / 16; i++) {
      store_matrices(chunk(2 * i, lane_index() / 16), pair(4 * i), pair(4 * i + 1), pair(4 * i + 2), pair(4 * i + 3));
    }
    if (COLUMNS % 16) store_matrices(chunk(COLUMNS / 8 - 1, 0), pair(COLUMNS / 4 - 2), pair(COLUMNS / 4 - 1));
  }

  // Reads the first 4 * PAIRS columns of a warp's 16 rows by ldmatrix, as the packed pairs of a Fragment.
  template <int PAIRS>
  DEVICE void read_rows(int first_row, u32 (&pairs)[PAIRS]) const {
    UNROLL
    for (int i = 0; i < PAIRS / 4; i++) {
      u32 words[4];
      load_matrices(words, &panel[i / 4][lane_offset(first_row, 2 * i, lane_index() / 16)]);
      UNROLL
      for (int j = 0; j < 4; j++) pairs[4 * i + j] = words[j];
    }
  }

  DEVICE void clear_row(int row) {
    NO_UNROLL
    for (int i = 0; i < 8 * PANELS; i++) store_shared(&panel[i / 8][row * 128 + i % 8 * 16], Chunk{});
  }

 private:
  // Returns the swizzled byte offset, within its panel, of chunk i + next of row first_row + lane % 16.
  DEVICE static u32 lane_offset(int first_row, int i, u32 next) {
    const u32 lane = lane_index();
    return ((first_row + lane % 16) * 128 + lane % 8 * 16) ^ next * 16 ^ i % 8 * 16;
  }
};
