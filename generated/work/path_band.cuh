// The Path (see work.cuh) of a kernel with no custom mask, layout or mask function. It walks every block within the
// mask's band, from the first column that the tile sees.
#pragma once

#include "work.cuh"

template <class Side>
class BandPath {
 public:
  BandPath() = default;
  DEVICE BandPath(const Arguments& args, const Work& work)
      : origin(tile_origin(args, work) + work.first_block * Side::BLOCK) {}

  DEVICE int column(int block) const { return origin + block * Side::BLOCK; }

  DEVICE static Blocks blocks(const Arguments& args, const Work& work, int first_row, int rows) {
    const int first = packing_of(args).query(first_row), last = packing_of(args).query(first_row + rows - 1);
    return band_of<Side>(args, work).template blocks<Side::BLOCK>(tile_origin(args, work), first, last - first + 1);
  }

  DEVICE static int count(const Arguments& args, const Work& work) {
    return blocks(args, work, work.row, Side::TILE << stretch_log2(args)).end;
  }

  template <int LANES>
  DEVICE static void skip_hidden(const Arguments& /*args*/, Work& /*work*/) {}

  DEVICE static int tile_origin(const Arguments& args, const Work& work) {
    const u32 first = band_of<Side>(args, work).origin(packing_of(args).query(work.row));
    if (aligns_blocks(args)) return first / Side::BLOCK * Side::BLOCK;
    // The keys before the first tile's must not be read. So it begins earlier only if its later blocks gain by that.
    const auto band = band_of<Side>(args, work);
    const bool steps_back = work.row > 0 || band.upper - band.lower > 4 * Side::BLOCK;
    return steps_back ? first - min((work.sequence.keys(args).start + first) % ORIGIN_STEP, first) : first;
  }

 private:
  int origin = 0;
};
