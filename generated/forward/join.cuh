// Joins the parts of split tiles, always in the same order, and stores their O and LSE. The grid's warps are spread
// evenly over the slots in use, and all those at one tile's slots share its rows.
#pragma once

#include "../core/state.cuh"
#include "partial.cuh"

constexpr u32 QUADS = V_HEAD_DIM / 4, LANE_PARTS = 4;  // a lane has the loads of this many parts in flight

// A Quad is the result for four adjacent channels of one row, over some of its keys.
using Quad = State<4>;

DEVICE Quad quad_of(const Partial& partial, u32 row, u32 channel) {
  const RowTotal row_total = partial.totals[row];
  const Chunk chunk = *reinterpret_cast<const Chunk*>(&partial.mean[row][channel]);
  Quad quad = {row_total.reference, row_total.total};
  UNROLL
  for (int c = 0; c < 4; c++) quad.mean[c] = float_from_bits(chunk.word[c]);
  return quad;
}

// Returns the join of all a tile's parts. Lanes that are 2^abreast_log2 apart share the work, and the first of them has
// the result.
DEVICE Quad join_quads(const Partial* parts, const Label& label, u32 abreast_log2, u32 row, u32 channel) {
  Quad joined;
  NO_UNROLL
  for (u32 first = (lane_index() >> abreast_log2) * LANE_PARTS; first < label.parts;
       first += 32 * LANE_PARTS >> abreast_log2) {
    Quad own[LANE_PARTS];
    UNROLL
    for (u32 i = 0; i < LANE_PARTS; i++) {
      if (first + i < label.parts) own[i] = quad_of(parts[first + i], row, channel);
    }
    joined.join(own, label.unit);
  }
  NO_UNROLL
  for (u32 distance = 1 << abreast_log2; distance < 32; distance *= 2) {
    Quad other[1] = {{shuffle_xor(joined.reference, distance), shuffle_xor(joined.total, distance)}};
    UNROLL
    for (int c = 0; c < 4; c++) other[0].mean[c] = shuffle_xor(joined.mean[c], distance);
    joined.join(other, label.unit);
  }
  return joined;
}

// A warp calls this to join one of the `shares` that each slot has of its tile's rows.
DEVICE void join_share(const FinishArguments& args, u32 slot, u32 share, u32 shares) {
  const Label label = partials_of(args)[slot].label;
  if (!label.parts) return;
  u32 abreast_log2 = 5;  // of the lanes that take different quads; two at least fill a sector
  while (abreast_log2 > 1 && 32 * LANE_PARTS >> abreast_log2 < label.parts) abreast_log2--;
  const u32 first_row = max(-label.row, 0),
            end_row = min(packing_of(args).rows(label.queries.count) - label.row, TILE_Q);
  const u32 items = (end_row - first_row) * QUADS;
  NO_UNROLL
  for (u32 first = (share * label.parts + label.part) << abreast_log2; first < items;
       first += shares * label.parts << abreast_log2) {
    const u32 item = first + (lane_index() & ((1 << abreast_log2) - 1)), channel = item % QUADS * 4;
    const u32 row = min(first_row + item / QUADS, end_row - 1);
    const Quad quad = join_quads(&partials_of(args)[slot - label.part], label, abreast_log2, row, channel);
    if (item >= items || lane_index() >> abreast_log2) continue;
    store_state<Sink>(args, label.queries, label.head, label.row + row, channel, quad, label.unit, label.v_descale);
  }
}

template <int THREADS>
DEVICE void join_slots(const FinishArguments& args) {
  const u32 used = args.slots ? *args.partials : 0, warps = cta_count() * (THREADS / 32);
  if (!used) return;
  const u32 shares = max(warps / used, 1u);
  NO_UNROLL
  for (u32 i = thread_index() / 32 * cta_count() + cta_index(); i < used * shares; i += warps) {
    join_share(args, i % used, i / used, shares);
  }
}
