// Unpacks blocks of an FP8 K or V to 16 bits in shared memory, for a kernel whose products have 16 bits. A loader puts
// the codes at the start of the block's own buffer, and each row is then widened in place.
#pragma once

#include "../narrow/formats.cuh"
#include "tile.cuh"

constexpr int UNPACKING_WARPS = 2;  // for K, and as many for V

// Returns a block's buffer as the loader sees it, with two codes in each element.
template <int ROWS, int COLUMNS>
DEVICE Tile<ROWS, COLUMNS / 2>& codes_of(Tile<ROWS, COLUMNS>& block) {
  return reinterpret_cast<Tile<ROWS, COLUMNS / 2>&>(block);
}

// Unpacks one warp's half of a block's rows. Eight lanes take a row, and each takes eight channels of every panel. The
// two rows that a half of the warp reads together lie in different banks.
template <class Format, int ROWS, int COLUMNS>
DEVICE void unpack_rows(Tile<ROWS, COLUMNS>& block, int warp) {
  constexpr int PANELS = Tile<ROWS, COLUMNS>::PANELS, SLABS = ROWS % 32 == 0 && PANELS <= 2 ? 4 : 2;
  const u32 lane = lane_index(), chunk = lane % 8, row = 2 * warp + lane / 16 + lane / 8 % 2 * 4;
  const u32 code_place = row * 128 + (chunk / 2 ^ row) * 16 + chunk % 2 * 8, place = row * 128 + (chunk ^ row) * 16;
  NO_UNROLL
  for (int first = 0; first < ROWS; first += 8 * SLABS) {
    u64 codes[SLABS][PANELS];
    const auto slab = [&](int panel, int s) { return &block.panel[panel][(first + 8 * s) * 128]; };
    UNROLL
    for (int i = 0; i < SLABS * PANELS; i++) {
      const int s = i / PANELS, panel = i % PANELS;
      codes[s][panel] = *reinterpret_cast<const u64*>(slab(panel / 2, s) + (code_place ^ panel % 2 * 64));
    }
    sync_warp();  // the rows' codes are all read before any is overwritten
    UNROLL
    for (int i = 0; i < SLABS * PANELS; i++) {
      const int s = i / PANELS, panel = i % PANELS;
      Chunk pairs;
      UNROLL
      for (int j = 0; j < 4; j++) pairs.word[j] = unpack_pair<Format, Element>(codes[s][panel] >> j / 2 * 32, j % 2);
      store_shared(slab(panel, s) + place, pairs);
    }
  }
}
