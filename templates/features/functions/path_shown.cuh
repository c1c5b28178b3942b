// The Path (see work/work.cuh) under a mask function: the blocks of the band, less those that the function's bounds
// prove to be hidden. The thread that deals a tile finds them, so no tensor describes the mask.
#pragma once

#include "../../work/path_band.cuh"
#include "functions.cuh"

template <class Side>
class Path {
  using Whole = BandPath<Side>;

 public:
  Path() = default;
  DEVICE Path(const Arguments& args, const Work& work)
      : shown(work.shown), origin(Whole::tile_origin(args, work)), first_block(work.first_block) {}

  DEVICE int column(int block) const { return origin + shown.nth(first_block + block) * Side::BLOCK; }

  DEVICE static Blocks blocks(const Arguments& args, const Work& work, int first_row, int rows) {
    const Blocks band = Whole::blocks(args, work, first_row, rows);
    const ShownBlocks& shown = work.shown;
    const int begin = min(shown.count_before(band.begin), shown.count_before(shown.end) - 1);
    return {begin, shown.count_before(band.first_full), shown.count_before(band.end_full),
            max(shown.count_before(band.end), begin + 1)};
  }

  DEVICE static int count(const Arguments& args, const Work& work) { return Whole::count(args, work); }

  DEVICE static void skip_hidden(const Arguments& args, Work& work) {
    const Surveyor surveyor(args, work);
    // Trims hidden blocks from the front, and then from the back. A step is halved whenever it may hold a shown score.
    int first = 0, end = work.blocks;
    NO_UNROLL
    for (int step = end; step > 0; step = min(step, end - first)) {
      surveyor.bounds(first, first + step).high ? step /= 2 : first += step;
    }
    NO_UNROLL
    for (int step = (end - first) / 2; step > 0; step = min(step, end - first - 1)) {
      surveyor.bounds(end - step, end).high ? step /= 2 : end -= step;
    }
    work.shown = first < end ? surveyor.survey(first, end) : ShownBlocks{};
    if (!work.shown.groups) work.shown = {1, 0, 0, 1};  // a tile that sees nothing still walks one block
    work.blocks = work.shown.count_before(work.shown.end);
  }

 private:
  ShownBlocks shown = {};
  int origin = 0, first_block = 0;

  class Surveyor {
   public:
    DEVICE Surveyor(const Arguments& args, const Work& work)
        : args(args), work(work), origin(Whole::tile_origin(args, work)) {}

    // Returns the mask's bounds over the tile's rows and heads, and the band's blocks from `first` to `end`.
    DEVICE functions::Bounds bounds(int first, int end) const {
      const auto band = band_of<Side>(args, work);
      const int row = max(packing_of(args).query(work.row), 0), column = origin + first * Side::BLOCK;
      const int last_row = min(packing_of(args).query(work.row + Side::TILE - 1), band.rows - 1);
      const int last_column = min(origin + end * Side::BLOCK, band.columns) - 1;
      const int heads = Side::OF_KEYS ? args.group : packing_of(args).heads;
      return mask_bounds<functions::Mask, Side::OF_KEYS>(args, work, {work.head, work.head + heads - 1},
                                                         {row, max(last_row, row)}, {column, max(last_column, column)});
    }

    // Finds the bit of each group of blocks. One evaluation covers a run of groups. The run doubles while the mask is
    // certainly shown or certainly hidden there, and halves when it may be either.
    DEVICE ShownBlocks survey(u32 first, u32 end) const {
      u32 group_log2 = 0;
      while ((end - first - 1) >> group_log2 >= 64) group_log2++;
      const u32 count = ((end - first - 1) >> group_log2) + 1;
      u64 groups = 0;
      NO_UNROLL
      for (u32 group = 0, run = 1; group < count; run = min(run, count - group)) {
        const auto found = bounds(first + (group << group_log2), min(first + ((group + run) << group_log2), end));
        if (!found.is_point() && run > 1) {
          run /= 2;
          continue;
        }
        if (found.high) groups |= ~u64{0} >> (64 - run) << group;
        group += run, run = found.is_point() ? 2 * run : 1;
      }
      return {groups, first, group_log2, end};
    }

   private:
    const Arguments& args;
    const Work& work;
    const int origin;
  };
};
