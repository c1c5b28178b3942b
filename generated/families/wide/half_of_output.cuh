// One warpgroup's channels of O, with the product that adds to them. `Slice` is the matching slice of V.
#pragma once

#include "../wgmma/values.cuh"
#include "relay.cuh"

template <class Slice>
class HalfOfOutput {
 public:
  DEVICE explicit HalfOfOutput(Shared& shared) : ring(shared.blocks), gates(shared.gates[Slice::RING]) {}

  // Rescales O, and starts O += P V for the next block. `adds` is false for a tile's first, which overwrites O.
  DEVICE void issue(Weights& weights, const Gains& gains, bool adds) {
    if (__builtin_expect(any_lane(gains.value[0] != 1.f || gains.value[1] != 1.f), 0)) {
      UNROLL
      for (int i = 0; i < Outputs::COUNT; i++) outputs.value[i] *= gains.value[Outputs::row_of(i)];
    }
    const auto v = ring.operand(cursor.stage);
    cursor.wait_full(gates);
    settle(weights);
    wgmma_fence();
    add_values<Slice::CHANNELS>(outputs.value, weights.pair, v, Slice::COLUMN / 64, adds);
    wgmma_commit();
  }

  // Frees the slice of V, once the product is complete.
  DEVICE void release() {
    release_slice(gates[cursor.stage]);
    cursor.advance();
  }

  // Keeps the compiler from moving uses of the product's registers across a fence or a wait.
  DEVICE void settle(Weights& weights) { pin(outputs.value), pin(weights.pair); }

  DEVICE void await(Weights& weights) {
    wgmma_wait<0>();
    settle(weights);
    release();
  }

  // Stores this warp's rows, in O or in the slot of a split tile's part.
  DEVICE void store(const Arguments& args, const Work& work, int first_row, const RowResults<2>& result) const {
    if (uniform(QueryRun::rows_inside(args, work, first_row)) <= 0) return;
    if (SPLITS_KEYS && uniform(work.slot) != Work::WHOLE) {
      return store_partial<Slice::CHANNELS>(args, work, first_row - work.row, outputs, result, Slice::CHANNEL);
    }
    store_slice<Slice::CHANNELS>(args, work, first_row, outputs, result, Slice::CHANNEL);
  }

 private:
  using Outputs = Fragment<Slice::CHANNELS>;

  const Ring<Block> ring;
  Gate (&gates)[STAGES];
  Cursor<STAGES> cursor;
  Outputs outputs = {};
};
