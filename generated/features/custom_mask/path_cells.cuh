// The Path (see work/work.cuh) for a custom mask: only the blocks of cells that are not empty. A causal mask cuts the
// end from a row's list of cells, and the beginning from a column's.
#pragma once

#include "custom_mask.cuh"

template <class Side>
class Path {
  static constexpr int CELL_BLOCKS = CELL / Side::BLOCK;

 public:
  Path() = default;
  DEVICE Path(const Arguments& args, const Work& work) : Path(args, work, work.blocks / CELL_BLOCKS) {}

  DEVICE int column(u32 block) const {
    return cell(min(first + static_cast<int>(block / CELL_BLOCKS), last)) * CELL + block % CELL_BLOCKS * Side::BLOCK;
  }

  DEVICE static Blocks blocks(const Arguments& /*args*/, const Work& work, int /*first_row*/, int /*rows*/) {
    return {0, 0, work.blocks, work.blocks};
  }

  // A tile that sees nothing still walks one block.
  DEVICE static int count(const Arguments& args, const Work& work) {
    const Path all(args, work, 0);
    const auto band = band_of<Side>(args, work);
    const int bound =
        Side::OF_KEYS ? band.begin(work.row) / CELL : (band.end(work.row + Side::TILE - 1) + CELL - 1) / CELL;
    int low = 0, high = all.length(args);
    if (Side::OF_KEYS ? all.cell(0) >= bound : all.cell(all.last) < bound) return max(high * CELL_BLOCKS, 1);
    NO_UNROLL
    while (low < high) {
      const int middle = (low + high) / 2;
      if (all.cell(middle) < bound) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return max((Side::OF_KEYS ? all.length(args) - low : low) * CELL_BLOCKS, 1);
  }

  template <int LANES>
  DEVICE static void skip_hidden(const Arguments& /*args*/, Work& /*work*/) {}

 private:
  const int* list = nullptr;  // null means every cell, for a tile of keys whose query heads have different masks
  int first = 0, last = 0;

  DEVICE Path(const Arguments& args, const Work& work, int cells) {
    if (!Side::OF_KEYS || args.plane_heads % args.group == 0) {
      list = plane_of(args, work.sequence.batch, work.head).list(Side::OF_KEYS, static_cast<u32>(work.row) / CELL);
    }
    last = max(length(args) - 1, 0);
    first = Side::OF_KEYS ? max(length(args) - cells, 0) : 0;
  }

  DEVICE int length(const Arguments& args) const { return !Side::OF_KEYS || list ? list[0] : args.query_cells; }
  DEVICE int cell(int i) const { return !Side::OF_KEYS || list ? list[1 + i] : i; }
};
