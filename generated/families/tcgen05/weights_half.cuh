// Weights writes a thread's row of P to tensor memory, as the A operand of P V. This one rounds it to 16 bits.
//
// It is constructed before a block's scores arrive, so that any loads overlap the wait for them. Once the scores are in
// registers, `store` takes each run of RUN weights in turn. The reference's own weight is TOP, and P V multiplies every
// weight by UNIT.
#pragma once

#include "products.cuh"

struct Weights {
  static constexpr int RUN = 32;
  static constexpr float TOP_LOG2 = REFERENCE_LOG2, TOP = 1.f / (u64{1} << -REFERENCE_LOG2), UNIT = 1.f;

  DEVICE Weights(const Arguments& /*args*/, const Work& /*work*/, int /*first_key*/) {}

  DEVICE static void store(Shared& /*shared*/, const Columns& columns, const float* run, int key) {
    u32 pairs[RUN / 2];
    UNROLL
    for (int i = 0; i < RUN / 2; i++) pairs[i] = Element::pack(run[2 * i], run[2 * i + 1]);
    tensor_store(columns.weights(key), pairs);
  }
};
