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

  // Starts the TMA load, which counts as one arrival at `full`. Boxes past the end of the sequence are left out, but
  // for the first.
  DEVICE void load(const Arguments& args, const Work& work, int first_row, Barrier& full) {
    const int rows = max(rows_inside(args, work, first_row), 1);
    full.arrive_expecting(((rows + args.box_rows - 1) & -args.box_rows) * PANELS * 128);
    each_box(args, work, first_row, rows, [&](const Box<true>& box, int row, int i) {
      int channel = 64 * i;
      const TensorMap& map = query_map(args, channel);
      box.load(&panel[i][row * 128], full, map, channel);
    });
  }

  // Prefetches the first box into L2.
  DEVICE static void prefetch(const Arguments& args, const Work& work, int first_row) {
    UNROLL
    for (int i = 0; i < PANELS; i++) {
      int channel = 64 * i;
      const TensorMap& map = query_map(args, channel);
      first_box(args, work, first_row).prefetch(map, channel);
    }
  }

  DEVICE void store(const Arguments& args, const Work& work, int first_row, const TensorMap& map) const {
    const int rows = rows_inside(args, work, first_row);
    if (rows <= 0) return;
    each_box(args, work, first_row, rows,
             [&](const Box<true>& box, int row, int i) { box.store(&panel[i][row * 128], map, 64 * i); });
  }

  // Returns how many of a run's rows lie in its sequence; or 0 or less for none.
  DEVICE static int rows_inside(const Arguments& args, const Work& work, int first_row) {
    return first_row < 0 ? 0 : min(packing_of(args).rows(work.sequence.queries(args).count) - first_row, 64);
  }

 private:
  DEVICE static Box<true> first_box(const Arguments& args, const Work& work, int first_row) {
    const int row = max(first_row, 0);
    return {packing_of(args).query(row), work.head + packing_of(args).member(row), work.sequence.queries(args)};
  }

  // Calls visit(box, its first row in the run, panel) for the boxes that hold the run's first `rows` rows, at least 1.
  template <class Visit>
  DEVICE static void each_box(const Arguments& args, const Work& work, int first_row, int rows, Visit visit) {
    const int heads = static_cast<int>(packing_of(args).heads);
    Box<true> box = first_box(args, work, first_row);
    NO_UNROLL
    for (int row = 0;;) {
      UNROLL
      for (int i = 0; i < PANELS; i++) visit(box, row, i);
      row += args.box_rows;
      if (row >= rows) return;
      box.head += args.box_rows;
      if (box.head == work.head + heads) box.head -= heads, box.token++;
    }
  }
};
