// Output: a finished row's LSE, and its O in the dtype.
#pragma once

#include "work.cuh"

template <class Outputs, class Result>
DEVICE void store_lse(const Arguments& args, const Work& work, int first_query, const Result& result) {
  if (!args.lse || Outputs::first_column() != 0) return;
  float* const lse = args.lse + work.batch * args.lse_batch_stride + work.head * args.lse_head_stride;
  UNROLL
  for (int r = 0; r < Outputs::ROWS; r++) {
    const int query = first_query + Outputs::row(r);
    if (query >= 0 && query < args.q_len) lse[query * args.lse_token_stride] = result.lse[r];
  }
}

// Values 2i and 2i + 1 of O. A mean of finite values is finite, so what rounding lifts past the dtype's range is
// clamped; an infinite sum becomes NaN instead, and stays visible. An empty row's weights are 0, but they may have
// met a NaN in another row's values.
template <class Element, class Outputs, class Result>
DEVICE u32 output_pair(const Outputs& outputs, const Result& result, int i) {
  const int r = Outputs::row_of(2 * i);
  const float low = outputs.value[2 * i], high = outputs.value[2 * i + 1];
  const u32 pair = Element::pack_finite(fmaf(low, result.gain[r], low * 0.f), fmaf(high, result.gain[r], high * 0.f));
  return pair & (result.empty[r] ? 0u : ~0u);
}
