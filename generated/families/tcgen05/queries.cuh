// A QueryHalf holds the 128 rows of Q that one half of a tile has. A row is one head of one query (work/packing.cuh),
// and a TMA box has args.box_rows of them.
//
// Rows outside the sequence keep what the buffer held, or get the next sequence's queries. That does no harm, since no
// row of a product depends on another, and those rows of O are not stored.
#pragma once

#include "../../tma/tile.cuh"
#include "../../work/work.cuh"

struct QueryHalf : Tile<128, QK_COLUMNS> {
  // The rows [begin, end) of a half lie in its sequence. `begin` is 0 or 64, unless there are none.
  struct Inside {
    int begin, end;

    DEVICE Inside(const Arguments& args, const Work& work, int first_row)
        : begin(clamp(-first_row, 0, 128)),
          end(clamp(packing_of(args).rows(work.sequence.queries(args).count) - first_row, begin, 128)) {}
  };

  // Starts the load, which counts as one arrival at `full`.
  DEVICE void load(const Arguments& args, const Work& work, int first_row, Barrier& full) {
    const Inside rows(args, work, first_row);
    full.arrive_expecting(((rows.end - rows.begin + args.box_rows - 1) & -args.box_rows) * PANELS * 128);
    each_box(args, work, first_row, [&](int row, int i, int head, int token, int batch) {
      tma_load(&panel[i][row * 128], full, args.q, 64 * i, head, token, batch);
    });
  }

  DEVICE static void prefetch(const Arguments& args, const Work& work, int first_row) {
    each_box(args, work, first_row, [&](int /*row*/, int i, int head, int token, int batch) {
      tma_prefetch(args.q, 64 * i, head, token, batch);
    });
  }

 private:
  // Calls visit(the box's first row, its panel, and its coordinates in Q) for each box.
  template <class Visit>
  DEVICE static void each_box(const Arguments& args, const Work& work, int first_row, Visit visit) {
    const Inside rows(args, work, first_row);
    const Span queries = work.sequence.queries(args);
    NO_UNROLL
    for (int row = rows.begin; row < rows.end; row += args.box_rows) {
      const int head = work.head + packing_of(args).member(first_row + row);
      const int token = queries.start + packing_of(args).query(first_row + row);
      UNROLL
      for (int i = 0; i < PANELS; i++) visit(row, i, head, token, queries.batch);
    }
  }
};
