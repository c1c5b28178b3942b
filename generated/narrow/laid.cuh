// This file defines "laid-out" V, the form in which a narrow P V reads it. The MMA instructions want a channel's keys
// adjacent, and in the order of the weights, so an earlier launch, lay_out.cuh, transposes V into the workspace block
// by block. Keys that no query sees become zeros.
#pragma once

#include "../ptx/memory.cuh"
#include "scales.cuh"
#include "weights.cuh"

// A LaidBlock holds TILE_KV keys: their codes as [strip, channel] chunks of 16 bytes, and then any block scales.
struct LaidBlock {
  static constexpr int STRIP = 128 / ValueFormat::BITS, STRIPS = TILE_KV / STRIP;  // a strip's keys fill a chunk
  static constexpr int BLOCKS = ValueFormat::BLOCK ? TILE_KV / ValueFormat::BLOCK : 0, SCALE_WORDS = (BLOCKS + 3) / 4;
  static constexpr int CHANNELS = V_HEAD_DIM + TOTAL_CHANNELS;
  static constexpr int CODE_BYTES = STRIPS * CHANNELS * 16, BYTES = CODE_BYTES + SCALE_WORDS * V_HEAD_DIM * 4;
  static constexpr int ROWS = BYTES / 128;  // the 128-byte rows in which a Loader copies the block

  alignas(16) char byte[BYTES];

  DEVICE Chunk* codes(int strip, int channel) { return reinterpret_cast<Chunk*>(byte) + strip * CHANNELS + channel; }
  DEVICE u32* scales(int word, int channel) {
    return reinterpret_cast<u32*>(byte + CODE_BYTES) + word * V_HEAD_DIM + channel;
  }

  // These two match Tile's, for Loaders. They need no swizzle, since eight channels of a strip are adjacent already.
  DEVICE static u32 offset_of(int lane_row, int lane_chunk) { return lane_row * 128 + lane_chunk * 16; }
  DEVICE char* at(u32 lane_offset, int row_step, int /*step*/) { return byte + lane_offset + row_step * 128; }
};

// Returns the block that holds a key. The token axis of `laid` counts blocks, and each sequence has at least one.
// A block past the last key has only weights of 0, so the last block serves in its place.
DEVICE LaidBlock* laid_block(const Strided<u16>& laid, const Span& keys, int sequence, int key, int kv_head) {
  if (WALKS_PAST_KEYS) key = max(min(key, keys.count - 1), 0);
  return reinterpret_cast<LaidBlock*>(laid.row(keys.batch, block_of_key<TILE_KV>(keys, sequence, key), kv_head));
}
