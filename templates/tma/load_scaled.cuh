// Loads a block of INT8 keys together with their scales. The quantiser leaves a head's scales contiguous, with room for
// a whole block after the last key, so one bulk copy brings them.
#pragma once

#include "../narrow/scales.cuh"
#include "load_tma.cuh"

struct ScaledBlock : Tile<TILE_KV, QK_COLUMNS> {
  float scales[256];  // the block uses TILE_KV / 16, and the rest keep the next stage on a multiple of 1024 bytes
};

class ScaledLoad : public KeyLoad<TILE_KV> {
 public:
  DEVICE ScaledLoad(const Arguments& args, const Work& work, int first_key) : KeyLoad(args, work, first_key) {
    const Span keys = work.sequence.keys(args);
    const int group = group_of_key(keys, work.sequence.batch, min(first_key, keys.count / 64 * 64));
    scales = args.k_scales.row(keys.batch, 0, work.kv_head) + group;
  }

  // `full` expects two arrivals, one for the codes and one for the scales. Each CTA of a cluster loads its own scales.
  template <class Await>
  DEVICE void into(const Arguments& args, const Work& work, ScaledBlock& block, Barrier& full, KeyTensor k,
                   Await await_buffer) const {
    constexpr int BYTES = TILE_KV / 16 * sizeof(float);
    KeyLoad::into(args, work, block, full, k, await_buffer);
    full.arrive_expecting(BYTES);
    bulk_load(block.scales, full, scales, BYTES);
  }

 private:
  const float* scales;
};
