// The launch that finishes the tiles that were split (parts.cuh). It adds each tile's slots of FP32 partials, always in
// the order of their steps, so the gradients repeat bit for bit.
#pragma once

#include "../core/rows.cuh"
#include "parts.cuh"

// Sums the same four channels of `count` slots, which lie `stride` chunks apart.
DEVICE void add_slots(float (&sums)[4], const Chunk* first, u32 stride, int count) {
  constexpr int IN_FLIGHT = 4;
  NO_UNROLL
  for (int slot = 0; slot < count; slot += IN_FLIGHT) {
    Chunk chunks[IN_FLIGHT];
    UNROLL
    for (int i = 0; i < IN_FLIGHT; i++) chunks[i] = load_global_if(first + (slot + i) * stride, slot + i < count);
    UNROLL
    for (int i = 0; i < 4 * IN_FLIGHT; i++) sums[i % 4] += float_from_bits(chunks[i / 4].word[i % 4]);
  }
}

DEVICE void store_four(float* to, const float (&x)[4], bool accumulates) {
  UNROLL
  for (int c = 0; c < 4; c += 2) {
    store_global(to + c, accumulates ? to[c] + x[c] : x[c], accumulates ? to[c + 1] + x[c + 1] : x[c + 1]);
  }
}

DEVICE void store_four(u16* to, const float (&x)[4], bool /*accumulates*/) {
  store_global(reinterpret_cast<u64*>(to), u64{Element::pack(x[2], x[3])} << 32 | Element::pack(x[0], x[1]));
}

// The CTAs take dK, dV and dQ in turn, and a thread takes four channels of a row at a time. As for a whole tile, a row
// that the band hides gets 0.
extern "C" __global__ void __launch_bounds__(ROW_KERNEL_THREADS, 1) join_gradients(const JoinArguments args) {
  constexpr u32 GRADIENTS = FUSES_DQ ? 2 : 3;
  join_stream();
  const bool is_k = cta_index() % GRADIENTS == 0, is_v = cta_index() % GRADIENTS == 1;
  u8* const list = is_k ? args.k_splits : is_v ? args.v_splits : args.q_splits;
  if (!list) return;
  const Splits& splits = splits_at(list);
  const auto gradient = is_k ? args.d_k : is_v ? args.d_v : args.d_q;
  const auto partials = reinterpret_cast<const Chunk*>(is_k   ? args.k_partials
                                                       : is_v ? args.v_partials
                                                              : args.q_partials);
  const u32 row_chunks = (is_v ? V_HEAD_DIM : HEAD_DIM) / 4;
  const u32 slot_chunks = (is_k ? args.k_tile : is_v ? args.v_tile : args.q_tile) * row_chunks;
  const float gain = is_v ? splits.v_gain : args.scale;
  NO_UNROLL
  for (u32 item = cta_index() / GRADIENTS * ROW_KERNEL_THREADS + thread_index(); item < splits.tile_count * slot_chunks;
       item += cta_count() / GRADIENTS * ROW_KERNEL_THREADS) {
    const SplitTile tile = splits.tiles[item / slot_chunks];
    const u32 chunk = item % slot_chunks;
    const int row = tile.row + static_cast<int>(chunk / row_chunks);
    if (!tile.span.has(row)) continue;
    float sums[4] = {};
    add_slots(sums, partials + tile.first_slot * slot_chunks + chunk, slot_chunks, tile.parts);
    UNROLL
    for (float& sum : sums) sum = tile.band.begin(row) < tile.band.end(row) ? sum * gain : 0.f;
    const auto to = gradient.row(tile.span.batch, tile.span.start + row, tile.head) + chunk % row_chunks * 4;
    store_four(to, sums, args.accumulates);
  }
}
