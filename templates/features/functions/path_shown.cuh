// The Path (see work/work.cuh) under a mask function: the blocks of the band, less those that the function's bounds
// prove to be hidden. The warp that deals a tile finds them, so no tensor describes the mask.
#pragma once

#include "../../work/path_band.cuh"
#include "functions.cuh"

template <class Side>
class Path {
  using Whole = BandPath<Side>;

 public:
  Path() = default;
  // The Work must outlive the Path. Where it lies in shared memory, the Path then takes few registers.
  DEVICE Path(const Arguments& args, const Work& work) : work(&work), origin(Whole::tile_origin(args, work)) {}

  DEVICE int column(int block) const { return origin + work->shown.nth(work->first_block + block) * Side::BLOCK; }

  // Whether the mask shows all of the tile's scores in the block that begins at this column.
  DEVICE bool shows_all(int column) const {
    return work->shown.is_full(static_cast<u32>(column - origin) / Side::BLOCK);
  }

  DEVICE static Blocks blocks(const Arguments& args, const Work& work, int first_row, int rows) {
    const Blocks band = Whole::blocks(args, work, first_row, rows);
    const ShownBlocks& shown = work.shown;
    const int begin = min(shown.count_before(band.begin), shown.count_before(shown.end) - 1);
    return {begin, shown.count_before(band.first_full), shown.count_before(band.end_full),
            max(shown.count_before(band.end), begin + 1)};
  }

  DEVICE static int count(const Arguments& args, const Work& work) { return Whole::count(args, work); }

  // Surveys the whole band, and then the stretch from the first to the last group that may be shown, for as long as
  // that makes the groups smaller.
  template <int LANES>
  DEVICE static void skip_hidden(const Arguments& args, Work& work) {
    ShownBlocks& shown = work.shown = {};
    if (work.blocks <= 0) return;
    shown.end = work.blocks;
    NO_UNROLL
    do {
      u32 group_log2 = 0;
      while ((shown.end - shown.first - 1) >> group_log2 >= 64) group_log2++;
      if (group_log2 > 0 && group_log2 == shown.group_log2) break;
      shown = survey<LANES>(args, work, {0, 0, shown.first, group_log2, shown.end, 0});
      if (!shown.groups) shown = {1, 0, 0, 0, 1, 0};  // a tile that sees nothing still walks one block
      shown.trim();
    } while (shown.group_log2 > 0);
    work.blocks = shown.count_before(shown.end);
  }

 private:
  const Work* work = nullptr;
  int origin = 0;

  // Sets the bits of each group, from the mask's bounds over the tile's rows and heads. Each lane takes one group.
  template <int LANES>
  DEVICE static ShownBlocks survey(const Arguments& args, const Work& work, ShownBlocks shown) {
    const auto band = band_of<Side>(args, work);
    const int row = max(packing_of(args).query(work.row), 0), origin = Whole::tile_origin(args, work);
    const int last_row = max(min(packing_of(args).query(work.row + Side::TILE - 1), band.rows - 1), row);
    const int last_head = work.head + (Side::OF_KEYS ? args.group : packing_of(args).heads) - 1;
    const auto block_at = [&](u32 group) { return min(shown.first + (group << shown.group_log2), shown.end); };
    const auto column_at = [&](u32 group) { return min(origin + block_at(group) * Side::BLOCK, band.columns + 0u); };
    const auto votes = [](bool holds) -> u64 { return LANES > 1 ? lanes_where(holds) : holds; };
    NO_UNROLL
    for (u32 group = 0; block_at(group) < shown.end; group += LANES) {
      const u32 own = group + lane_index() % LANES;
      const int column = static_cast<int>(column_at(own)), end = static_cast<int>(column_at(own + 1));
      // The rows seem to change, so that what follows from them is not kept in a producer's few registers.
      const functions::Bounds rows(static_cast<int>(opaque(row)), static_cast<int>(opaque(last_row)));
      const auto found = mask_bounds<functions::Mask, Side::OF_KEYS>(args, work, {work.head, last_head}, rows,
                                                                     {column, max(end - 1, column)});
      shown.groups |= votes(found.high && block_at(own) < shown.end) << group;
      shown.full_groups |= votes(found.low) << group;
    }
    return shown;
  }
};
