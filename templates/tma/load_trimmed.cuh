// Loads a block of K or V by TMA, with zeros in place of the keys past the end of a layout's short block. It has the
// interface of load_tma.cuh.
//
// TMA clips only at the end of an axis. So the map's token axis has just the box's ROWS rows, and begins ROWS tokens
// before the tensor; a fourth axis slides it by whole tokens, until it ends where the keys do. No address outside the
// tensor is touched. Like core/box.cuh, this is for Hopper only.
#pragma once

#include "../features/block_sparse/short_block.cuh"
#include "tile.cuh"

using KeyTensor = const TensorMap&;

template <int ROWS>
class KeyLoad {
 public:
  static constexpr bool TAKES_A_WARP = false;

  DEVICE KeyLoad(const Arguments& args, const Work& work, int first_key)
      : first_key(first_key), end(keys_end(args, work, first_key)) {}

  template <class Block, class Await>
  DEVICE void into(const Arguments& args, const Work& work, Block& block, Barrier& full, KeyTensor tensor,
                   Await await_buffer) const {
    const int count = count_of(args), head = work.kv_head, batch = work.sequence.batch;
    await_buffer();
    full.arrive_expecting(sizeof(block.panel));
    UNROLL
    for (int i = 0; i < Block::PANELS; i++)
      tma_load(block.panel[i], full, tensor, {64 * i, ROWS - count, head, first_key + count, batch});
  }

  // Prefetches the block into L2.
  template <class Block>
  DEVICE void prefetch(const Arguments& args, const Work& work, const Block& /*block*/, KeyTensor tensor) const {
    const int count = count_of(args);
    UNROLL
    for (int i = 0; i < Block::PANELS; i++)
      tma_prefetch(tensor, {64 * i, ROWS - count, work.kv_head, first_key + count, work.sequence.batch});
  }

 private:
  int first_key, end;

  DEVICE int count_of(const Arguments& args) const { return clamp(min(end, args.kv_len) - first_key, 0, ROWS); }
};
