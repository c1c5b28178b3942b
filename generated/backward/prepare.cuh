// The backward's first launch. It computes each query's delta = dO . O - dLSE. It also zeroes the FP32 sums of a fused
// dQ, the counters that follow them, and the gradients' rows that no sweep reaches.
#pragma once

#include "../core/rows.cuh"
#include "../core/soft_dtypes.cuh"

DEVICE float dot_product(const Chunk& a, const Chunk& b, float sum) {
  UNROLL
  for (int i = 0; i < 8; i++)
    sum = fmaf(Stored::unpack(a.word[i / 2], i % 2), Stored::unpack(b.word[i / 2], i % 2), sum);
  return sum;
}

// Eight lanes share a query. Each finds its share of dO . O, and then they all call store_delta.
DEVICE float share_of_delta(const PrepareArguments& args, u32 batch, u32 token, u32 head) {
  const u16 *const o = args.o.row(batch, token, head), *const d_o = args.d_o.row(batch, token, head);
  float share = 0.f;
  UNROLL
  for (u32 panel = 0; panel < V_HEAD_DIM; panel += 64) {
    const u32 channel = panel + static_cast<u32>(thread_index()) % 8 * 8;
    const auto chunk_of = [&](const u16* row) {  // a branch would keep the loads from being in flight together
      return load_global_if(reinterpret_cast<const Chunk*>(row + channel), channel < V_HEAD_DIM);
    };
    share = dot_product(chunk_of(o), chunk_of(d_o), share);
  }
  return share;
}

DEVICE void store_delta(const PrepareArguments& args, u32 batch, u32 token, u32 head, float delta) {
  UNROLL
  for (int lanes = 1; lanes < 8; lanes *= 2) delta += shuffle_xor(delta, lanes);
  if (thread_index() % 8 != 0) return;
  if (args.d_lse.data) {  // the gradient that flows into an LSE of -inf is often NaN, so it is ignored
    delta -= *args.lse.row(batch, token, head) == minus_infinity() ? 0.f : *args.d_lse.row(batch, token, head);
  }
  *args.delta.row(batch, token, head) = delta;
}

DEVICE void find_deltas(const PrepareArguments& args) {
  constexpr u32 ROWS_AT_ONCE = ROW_KERNEL_THREADS / 8;
  NO_UNROLL
  for (u32 first = cta_index() * ROWS_AT_ONCE; first < args.rows; first += cta_count() * ROWS_AT_ONCE) {
    const u32 row = min(first + thread_index() / 8, args.rows - 1);
    const u32 head = row % args.heads, token = row / args.heads % args.q_len, batch = row / args.heads / args.q_len;
    store_delta(args, batch, token, head, share_of_delta(args, batch, token, head));
  }
}

extern "C" __global__ void prepare(const PrepareArguments args) {
  join_stream();
  find_deltas(args);
  NO_UNROLL
  for (i64 i = i64{cta_index()} * ROW_KERNEL_THREADS + thread_index(); i < args.zero_chunks;
       i += i64{cta_count()} * ROW_KERNEL_THREADS) {
    store_global(args.zeros + 16 * i, Chunk{});
  }
  if (!args.clears) return;
  const i64 entries = PACKED ? 1 : args.batch;
  const Covered queries(args.attends, args.q_starts, args.batch, args.q_len);
  const Covered keys(args.attends, args.kv_starts, args.batch, args.kv_len);
  each_uncovered_row(queries, entries, args.q_len, args.heads,
                     [&](i64 batch, i64 token, i64 head) { clear_row<HEAD_DIM>(args.d_q.row(batch, token, head)); });
  each_uncovered_row(keys, entries, args.kv_len, args.kv_heads, [&](i64 batch, i64 token, i64 head) {
    clear_row<HEAD_DIM>(args.d_k.row(batch, token, head));
    clear_row<V_HEAD_DIM>(args.d_v.row(batch, token, head));
  });
}
