// Loads a block of K or V by TMA, issued by a single lane.
#pragma once

#include "../work/work.cuh"
#include "tile.cuh"

using KeyTensor = const TensorMap&;

// The constructor locates a block. into() calls await_buffer(), which returns once `block` is free, and starts the
// copy, whose completion signals `full`. The block holds the tensor's channels from `channel` on.
template <int ROWS>
class KeyLoad {
 public:
  static constexpr bool TAKES_A_WARP = false;

  DEVICE KeyLoad(const Arguments& args, const Work& work, int first_key)
      : keys(work.sequence.keys(args)), head(work.kv_head), first_key(first_key) {}

  template <class Block, class Await>
  DEVICE void into(const Arguments& args, const Work& /*work*/, Block& block, Barrier& full, KeyTensor tensor,
                   Await await_buffer, int channel = 0) const {
    await_buffer();
    if (cluster_log2(args) == 0) return block.load(full, tensor, first_key, head, keys, channel);
    block.load_half(full, tensor, first_key, head, keys.batch, channel);
  }

 private:
  Span keys;
  int head, first_key;
};
