// A "sweep" is one main launch of the backward. This file says what a sweep owns and walks, and has its epilogue.
#pragma once

#include "../core/rows.cuh"
#include "parts.cuh"

// A sweep accumulates the gradients of the rows that its CTAs own: dQ or dK (GIVES_QK), dV (GIVES_V), or both dK and
// dV. A fused sweep of keys also adds its part to every dQ (ADDS_Q). All but the first sweep may overlap the one
// before.
template <class Side, bool QK, bool V, bool FIRST>
struct SweepOf : Side {
  static constexpr bool GIVES_QK = QK, GIVES_V = V, IS_FIRST = FIRST;
  static constexpr bool ADDS_Q = FUSES_DQ && QK;

  // Returns for how many heads a tile walks its path. A tile of keys walks it for every query head of its GQA group,
  // unless the path has blocks of them all.
  DEVICE static int members(const Arguments& args) { return Side::OF_KEYS && !LISTS_MEMBERS ? args.group : 1; }

  // Returns the query head, within that group, of a block in the walk for `member`.
  template <class AnyPath>
  DEVICE static int member_at(const AnyPath& path, int block, int member) {
    if constexpr (Side::OF_KEYS && LISTS_MEMBERS) {
      return path.member(block);
    } else {
      return member;
    }
  }

  DEVICE static Span own_span(const Arguments& args, const Work& work) {
    return Side::OF_KEYS ? work.sequence.keys(args) : work.sequence.queries(args);
  }
  DEVICE static Span walked_span(const Arguments& args, const Work& work) {
    return Side::OF_KEYS ? work.sequence.queries(args) : work.sequence.keys(args);
  }
  DEVICE static int own_head(const Work& work) { return Side::OF_KEYS ? work.kv_head : work.head; }
  DEVICE static int walked_head(const Work& work, int member) {
    return Side::OF_KEYS ? work.head + member : work.kv_head;
  }
};

// Where two warps or warpgroups share a sweep's keys, the Leader accumulates dV and the Follower dK.
template <class Sweep>
using LeaderOf = SweepOf<Sweep, /*QK=*/false, /*V=*/true, Sweep::IS_FIRST>;
template <class Sweep>
using FollowerOf = SweepOf<Sweep, /*QK=*/true, /*V=*/false, Sweep::IS_FIRST>;

// Stores accumulators times `gain`, but exactly 0 in the rows for which sees(row) is false. An overflow stays infinite,
// for the loss scaler to see.
template <int CHANNELS, class Item, class Sums, class Sees>
DEVICE void store_sums(const Strided<Item>& tensor, const Span& span, int head, int first_row, const Sums& sums,
                       float gain, bool accumulates, Sees sees) {
  if constexpr (sizeof(Item) == sizeof(float)) {
    const auto row_sees = [&](int i) { return sees(first_row + Sums::row(Sums::row_of(i))); };
    each_pair<Sums, CHANNELS>(tensor, span, head, first_row, [&](int i, float* at) {
      const float low = row_sees(i) ? sums.value[i] * gain : 0.f, high = row_sees(i) ? sums.value[i + 1] * gain : 0.f;
      store_global(at, accumulates ? at[0] + low : low, accumulates ? at[1] + high : high);
    });
  } else {
    u32 kept_bits[Sums::ROWS];  // opaque, or else each pair is predicated, and loads the gain again
    UNROLL
    for (int r = 0; r < Sums::ROWS; r++) kept_bits[r] = opaque(sees(first_row + Sums::row(r)) ? ~0u : 0u);
    store_pairs<Sums, CHANNELS>(tensor, span, head, first_row, [&](int i) {
      return Element::pack(sums.value[i] * gain, sums.value[i + 1] * gain) & kept_bits[Sums::row_of(i)];
    });
  }
}

// Stores a gradient of the tile's own rows. A key that the band hides from every query gets 0, even if it holds NaN.
template <class Sweep, int CHANNELS, class Item, class Sums>
DEVICE void store_gradient(const Arguments& args, const Work& work, const Strided<Item>& tensor, int first_row,
                           const Sums& sums, float gain) {
  const auto band = band_of<Sweep>(args, work);
  store_sums<CHANNELS>(tensor, Sweep::own_span(args, work), Sweep::own_head(work), first_row, sums, gain,
                       args.accumulates, [&](int row) { return band.begin(row) < band.end(row); });
}

// Stores a part's accumulators as they are, in its slot of `partials`, which is [slot, row of the tile, channel].
template <class Sweep, int CHANNELS, class Sums>
DEVICE void store_partial(const Arguments& args, const Work& work, float* partials, int slot, int first_row,
                          const Sums& sums) {
  const Strided<float> slots = {partials, Sweep::TILE * CHANNELS, CHANNELS, 0};
  each_pair<Sums, CHANNELS>(slots, {slot, -work.row, Sweep::own_span(args, work).count}, 0, first_row,
                            [&](int i, float* at) { store_global(at, sums.value[i], sums.value[i + 1]); });
}

// A warp's epilogue, for a whole tile or for a part that has a slot.
template <class Sweep, class QkSums, class VSums>
DEVICE void finish_part(const Arguments& args, const Work& work, int slot, int first_row, const QkSums& d_qk,
                        const VSums& d_v) {
  if (slot == SweepPart::WHOLE) {
    if (Sweep::GIVES_QK) store_gradient<Sweep, HEAD_DIM>(args, work, args.d_qk, first_row, d_qk, args.scale);
    if (Sweep::GIVES_V) store_gradient<Sweep, V_HEAD_DIM>(args, work, args.d_v, first_row, d_v, Dropout::gain(args));
  } else {
    if (Sweep::GIVES_QK) store_partial<Sweep, HEAD_DIM>(args, work, args.qk_partials, slot, first_row, d_qk);
    if (Sweep::GIVES_V) store_partial<Sweep, V_HEAD_DIM>(args, work, args.v_partials, slot, first_row, d_v);
  }
}

// Adds 1 to a counter that another launch awaits, once all of this warp's writes are visible to it.
DEVICE void count_warp(u32* counter) {
  sync_warp();
  if (lane_index() != 0) return;
  fence_device();
  count_up_to(counter, ~0u);
}
