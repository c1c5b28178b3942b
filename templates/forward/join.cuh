// Joins the parts of split tiles, always in the same order, and stores their O and LSE. A CTA takes a slot, and with it
// an equal share of the rows of that slot's tile, so a tile with many parts is joined by many CTAs.
#pragma once

#include "../core/state.cuh"
#include "partial.cuh"

constexpr u32 OCTETS = V_HEAD_DIM / 8, LANE_PARTS = 4;
static_assert(32 * LANE_PARTS >= MOST_PARTS);

// An Octet is the result for eight adjacent channels of one row, over some of its keys.
using Octet = State<8>;

DEVICE Octet octet_of(const Partial& partial, u32 row, u32 channel) {
  const RowTotal row_total = partial.totals[row];
  Octet octet = {row_total.reference, row_total.total};
  UNROLL
  for (int first = 0; first < 8; first += 4) {
    const Chunk chunk = *reinterpret_cast<const Chunk*>(&partial.mean[row][channel + first]);
    UNROLL
    for (int c = 0; c < 4; c++) octet.mean[first + c] = float_from_bits(chunk.word[c]);
  }
  return octet;
}

// Returns the join of all a tile's parts. `lanes` adjacent lanes share the work, and the first of them has the result.
DEVICE Octet join_octets(const Partial* parts, const Label& label, u32 lanes, u32 row, u32 channel) {
  Octet joined, own[LANE_PARTS];
  UNROLL
  for (u32 i = 0, part = (lane_index() & (lanes - 1)) * LANE_PARTS; i < LANE_PARTS; i++, part++) {
    if (part < label.parts) own[i] = octet_of(parts[part], row, channel);
  }
  joined.join(own, label.unit);
  NO_UNROLL
  for (u32 distance = 1; distance < lanes; distance *= 2) {
    Octet other[1] = {{shuffle_xor(joined.reference, distance), shuffle_xor(joined.total, distance)}};
    UNROLL
    for (int c = 0; c < 8; c++) other[0].mean[c] = shuffle_xor(joined.mean[c], distance);
    joined.join(other, label.unit);
  }
  return joined;
}

DEVICE void join_slots(const FinishArguments& args) {
  const Packing packing = packing_of(args);
  NO_UNROLL
  for (u32 slot = cta_index(); slot < args.slots; slot += cta_count()) {
    const Label label = partials_of(args)[slot].label;  // it is read beside the count, and ignored if past it
    if (slot >= *args.partials) return;
    if (!label.parts) continue;
    const Partial* const parts = &partials_of(args)[slot - label.part];
    u32 lanes_log2 = 0;
    while (LANE_PARTS << lanes_log2 < label.parts) lanes_log2++;
    const u32 first_row = max(-label.row, 0), end_row = min(packing.rows(label.queries.count) - label.row, TILE_Q);
    const u32 items = (end_row - first_row) * OCTETS, at_once = ROW_KERNEL_THREADS >> lanes_log2;
    NO_UNROLL
    for (u32 first = label.part * at_once; first < items; first += label.parts * at_once) {
      const u32 item = first + (thread_index() >> lanes_log2), channel = item % OCTETS * 8;
      const u32 row = min(first_row + item / OCTETS, end_row - 1);
      const Octet octet = join_octets(parts, label, 1 << lanes_log2, row, channel);
      if (item >= items || thread_index() % (1 << lanes_log2)) continue;
      store_state<Sink>(args, label.queries, label.head, label.row + row, channel, octet, label.unit, label.v_descale);
    }
  }
}
