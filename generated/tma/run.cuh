// A Run is 64 of a tile's rows of Q or O, which one consumer owns. A row is one head of one query (work/packing.cuh).
//
// A TMA box has args.box_rows rows. Where the count of packed heads divides 64, one box holds the whole run. Otherwise
// runs begin in the middle of a query, and each box holds a few heads of a single query.
#pragma once

#include "../work/work.cuh"
#include "tile.cuh"

// Returns the map of the tensor that has one of Q's channels, and makes `channel` count within it. The kernel defines
// this.
DEVICE const TensorMap& query_map(const Arguments& args, int& channel);

template <int COLUMNS>
struct Run : Tile<64, COLUMNS> {
  using Run::Tile::panel;
  using Run::Tile::PANELS;

  // Starts the TMA load, which counts as one arrival at `full`. Boxes past the end of the sequence are left out. With
  // `only_prefetches`, the first box is prefetched into L2 instead.
  DEVICE void load(const Arguments& args, const Work& work, int first_row, Barrier& full, bool only_prefetches) {
    const int rows = only_prefetches ? 1 : max(rows_inside(args, work, first_row), 1);
    if (!only_prefetches) full.arrive_expecting(((rows + args.box_rows - 1) & -args.box_rows) * PANELS * 128);
    each_box(args, work, first_row, rows, [&](const Box<true>& box, int row, int i) {
      int channel = 64 * i;
      const TensorMap& map = query_map(args, channel);
      only_prefetches ? box.prefetch(map, channel) : box.load(&panel[i][row * 128], full, map, channel);
    });
  }

  DEVICE void store(const Arguments& args, const Work& work, int first_row, const TensorMap& map) const {
    each_box(args, work, first_row, rows_inside(args, work, first_row),
             [&](const Box<true>& box, int row, int i) { box.store(&panel[i][row * 128], map, 64 * i); });
  }

  // Returns how many of a run's rows lie in its sequence; or 0 or less for none.
  DEVICE static int rows_inside(const Arguments& args, const Work& work, int first_row) {
    return first_row < 0 ? 0 : min(packing_of(args).rows(work.sequence.queries(args).count) - first_row, 64);
  }

 private:
  // Calls visit(box, its first row in the run, panel) for the boxes that hold the run's first `rows` rows.
  template <class Visit>
  DEVICE static void each_box(const Arguments& args, const Work& work, int first_row, int rows, Visit visit) {
    const Packing packing = packing_of(args);
    Box<true> box = {packing.query(first_row), work.head + packing.member(first_row), work.sequence.queries(args)};
    const int end_head = work.head + packing.heads;
    NO_UNROLL
    for (int row = 0; row < rows; row += args.box_rows) {
      UNROLL
      for (int i = 0; i < PANELS; i++) visit(box, row, i);
      box.head += args.box_rows;
      if (box.head == end_head) box.head -= packing.heads, box.token++;
    }
  }
};
