// This file undoes the quantiser's centring of K and of V, in the epilogue.
#pragma once

#include "../ptx/math.cuh"
#include "../work/work.cuh"

// Subtracting K's mean from every key lowered all of a row's scores by the amount in args.lse_offsets.
DEVICE void restore_lse(const Arguments& args, const Work& work, int query, float& lse) {
  const Span queries = work.sequence.queries(args);
  if (CENTRES_KEYS && queries.has(query) && lse > minus_infinity())
    lse += args.lse_offsets.first_row(queries, work.head)[query];
}

// Subtracting a centre from a channel of V lowered each accumulator by that centre times the row's total weight, which
// is the reciprocal of the softmax's gain. So this must come before a sink takes its share of the gain.
template <int FIRST_CHANNEL = 0, class Outputs, class Result>
DEVICE void restore_values(const Arguments& args, const Work& work, Outputs& outputs, const Result& result) {
  const float* const centres =
      args.v_centres.row(work.sequence.batch, 0, work.kv_head) + FIRST_CHANNEL + Outputs::first_column();
  float totals[Outputs::ROWS];
  UNROLL
  for (int r = 0; r < Outputs::ROWS; r++) totals[r] = fast_reciprocal(result.gain[r]);
  UNROLL
  for (int i = 0; i < Outputs::COUNT; i++) {
    if (FIRST_CHANNEL + Outputs::column_of(i) >= V_HEAD_DIM) continue;  // the accumulator may be wider than V
    outputs.value[i] = fmaf(centres[Outputs::column_of(i)], totals[Outputs::row_of(i)], outputs.value[i]);
  }
}
