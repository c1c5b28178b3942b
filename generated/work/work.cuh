// A Work describes one tile of rows, or one part of its keys, and is the unit that a CTA is scheduled with. A Path
// lists the blocks that it walks.
#pragma once

#include "mask.cuh"

// A Part says which of a split tile's blocks a Work walks, and which slot of the workspace takes their result.
template <bool MAY_SPLIT>
struct Part {
  static constexpr int WHOLE = -1;

  int first_block = 0, slot = WHOLE;
};

template <>
struct Part<false> {
  static constexpr int WHOLE = -1, first_block = 0, slot = WHOLE;
};

struct alignas(16) Work : Descales, CellRow, Skips, Part<SPLITS_KEYS> {
  static constexpr int GAP = -1;

  int blocks;  // how many blocks the tile walks; 0 when there is no more work, and GAP if this index has no tile
  int row;     // the tile's first row, which may be negative
  int head;    // the first query head of the tile's rows; for a tile of keys, of its GQA group
  int kv_head;
  Sequence sequence;

  DEVICE bool is_gap() const { return blocks == GAP; }

  DEVICE static Work gap() {
    Work none = {};
    none.blocks = GAP;
    return none;
  }
};

template <class Side>
DEVICE auto band_of(const Arguments& args, const Work& work) {
  return Side::band(work.sequence.lengths(args));
}

// The blocks that a tile walks. path_band.cuh and, under features/, custom_mask/path_cells.cuh,
// block_sparse/path_listed.cuh and functions/path_shown.cuh each give a Path, with these members:
//   count(args, work)                     the number of the whole tile's blocks
//   skip_hidden<LANES>(args, work)        leaves a whole tile's `blocks` only those that a mask function or a layout
//                                         shows; LANES is 32 if a whole warp calls it with one tile, and else 1
//   blocks(args, work, first_row, rows)   the Blocks of the whole tile that some of its rows see
//   Path(args, work).column(block)        the column at which one of the Work's blocks begins
template <class Side>
class Path;
