// Finding the deltas and zeroing a fused dQ's sums is bound by memory, and the sweep that follows by the tensor cores.
// So in a large problem `prepare` only zeroes the counters, and this launch does the rest on a few SMs, beside the
// first sweep. It takes the heads in the sweep's order, and counts each KV head's finished "stripes" of queries.
//
// A tile of the sweep waits until its KV head's count is full. That cannot deadlock, since the sweep begins only after
// all of these CTAs have begun, and they wait for nothing.
#pragma once

#include "prepare.cuh"
#include "sweep.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) prepare_heads(const PrepareArguments args) {
  constexpr u32 WARPS = 32, QUERIES_AT_ONCE = V_HEAD_DIM <= 64 ? 16 : V_HEAD_DIM <= 128 ? 8 : 4;
  join_stream();
  const u32 count = args.q_len, head_stripes = ceil_div(count, STRIPE_QUERIES);
  const u32 stripes = (PACKED ? 1 : args.batch) * args.heads * head_stripes;
  NO_UNROLL
  for (u32 stripe = cta_index() * WARPS + thread_index() / 32; stripe < stripes; stripe += cta_count() * WARPS) {
    const u32 batch_head = stripe / head_stripes, batch = batch_head / args.heads, head = batch_head % args.heads;
    const u32 begin = stripe % head_stripes * STRIPE_QUERIES, end = min(begin + STRIPE_QUERIES, count);
    NO_UNROLL
    for (u32 first = begin; first < end; first += QUERIES_AT_ONCE) {
      const auto token = [&](u32 i) { return min(first + 4 * i + lane_index() / 8, end - 1); };
      float shares[QUERIES_AT_ONCE / 4];
      UNROLL
      for (u32 i = 0; i < QUERIES_AT_ONCE / 4; i++) shares[i] = share_of_delta(args, batch, token(i), head);
      if (first % 16 == 0) clear_sums(args, batch, head, first);
      UNROLL
      for (u32 i = 0; i < QUERIES_AT_ONCE / 4; i++) store_delta(args, batch, token(i), head, shares[i]);
    }
    count_warp(&args.stripe_counts[batch_head / (args.heads / args.kv_heads)]);
  }
}
