// The forward's last launch, which writes the rows that the main kernel has not. It joins the parts of split tiles. It
// also gives rows that no tile has an O of 0, and an LSE of -inf or the sink's score. It does not touch K and V, which
// may be null.
#pragma once

#include "../core/rows.cuh"

constexpr int FINISH_THREADS = 1024;  // enough to have all the parts' results in flight at once

extern "C" __global__ void __launch_bounds__(FINISH_THREADS, 1) finish(const FinishArguments args) {
  join_stream();
  const Covered covered(args.attends, args.q_starts, args.batch, args.q_len);
  join_slots<FINISH_THREADS>(args);
  each_uncovered_row<FINISH_THREADS>(covered, PACKED ? 1 : args.batch, args.q_len, args.heads,
                                     [&](i64 batch, i64 token, i64 head) {
                                       clear_row<V_HEAD_DIM>(args.o.row(batch, token, head));
                                       if (args.lse.data) *args.lse.row(batch, token, head) = Sink::score(args, head);
                                     });
}
