// The forward's last launch, which writes the rows that the main kernel has not. It joins the parts of split tiles. It
// also gives rows that no tile has an O of 0, and an LSE of -inf or the sink's score. It does not touch K and V, which
// may be null.
#pragma once

#include "../core/rows.cuh"

extern "C" __global__ void __launch_bounds__(ROW_KERNEL_THREADS) finish(const FinishArguments args) {
  join_stream();
  const Covered covered(args.attends, args.q_starts, args.batch, args.q_len);
  join_slots(args);
  each_uncovered_row(covered, PACKED ? 1 : args.batch, args.q_len, args.heads, [&](i64 batch, i64 token, i64 head) {
    clear_row<V_HEAD_DIM>(args.o.row(batch, token, head));
    if (args.lse.data) *args.lse.row(batch, token, head) = Sink::score(args, head);
  });
}
