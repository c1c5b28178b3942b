// V as its narrow product reads it. The instructions want a channel's keys adjacent, and in the order of the weights,
// so a first launch, lay_out.cuh, rewrites V into the workspace block by block. Keys that no query sees become zeros.
#pragma once

#include "../ptx/memory.cuh"
#include "scales.cuh"
#include "weights.cuh"

struct LaidBlock {
  static constexpr int STRIP = 128 / ValueFormat::BITS, STRIPS = TILE_KV / STRIP;  // a strip's keys fill a chunk
  static constexpr int BLOCKS = ValueFormat::BLOCK ? TILE_KV / ValueFormat::BLOCK : 0, SCALE_WORDS = (BLOCKS + 3) / 4;
  static constexpr int CHANNELS = V_HEAD_DIM + TOTAL_CHANNELS;
  static constexpr int CODE_BYTES = STRIPS * CHANNELS * 16, BYTES = CODE_BYTES + SCALE_WORDS * V_HEAD_DIM * 4;
  static constexpr int ROWS = BYTES / 128;  // in which it is copied

  alignas(16) char byte[BYTES];

  DEVICE Chunk* codes(int strip, int channel) { return reinterpret_cast<Chunk*>(byte) + strip * CHANNELS + channel; }
  DEVICE u32* scales(int word, int channel) {
    return reinterpret_cast<u32*>(byte + CODE_BYTES) + word * V_HEAD_DIM + channel;
  }

  // As a Tile has it, but with no swizzle: eight channels of a strip are adjacent already.
  DEVICE char* chunk(int lane_row, int lane_chunk, int row_step, int /*step*/) {
    return byte + (lane_row + row_step) * 128 + lane_chunk * 16;
  }
};

// Each sequence has at least one block. The tensor's token axis counts them.
DEVICE LaidBlock* laid_block(const Strided<u16>& laid, const Span& keys, int sequence, int key, int kv_head) {
  return reinterpret_cast<LaidBlock*>(laid.row(keys.batch, block_of_key<TILE_KV>(keys, sequence, key), kv_head));
}
