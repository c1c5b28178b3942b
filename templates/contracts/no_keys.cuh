// The result where no query sees a key: O = 0 and LSE = -inf. K and V may not even have an address.
#pragma once

#include "../ptx/math.cuh"

constexpr int NO_KEYS_THREADS = 256;

extern "C" __global__ void no_keys(const NoKeysArguments args) {
  const i64 threads = i64{cta_count()} * NO_KEYS_THREADS;
  NO_UNROLL
  for (i64 row = i64{cta_index()} * NO_KEYS_THREADS + thread_index(); row < args.rows; row += threads) {
    const i64 head = row % args.heads, query = row / args.heads % args.q_len, batch = row / args.heads / args.q_len;
    u16* const o = args.o + batch * args.o_batch_stride + head * args.o_head_stride + query * args.o_token_stride;
    NO_UNROLL
    for (int channel = 0; channel < V_HEAD_DIM; channel++) o[channel] = 0;
    if (!args.lse) continue;
    args.lse[batch * args.lse_batch_stride + head * args.lse_head_stride + query * args.lse_token_stride] =
        float_from_bits(0xff800000);
  }
}
