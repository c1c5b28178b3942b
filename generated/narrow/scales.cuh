// This file finds block scales in memory. A head's scales form a matrix, with a column for each block, and a row for
// each token of Q or K, or for each channel of V. If `tiled`, that matrix lies in tiles of 128 x 4 bytes.
#pragma once

#include "../core/span.cuh"

struct Scales {
  const Strided<u8>& tensor;
  bool tiled;

  // For Q and K, of_token gives the address of a token's scales, and to_block the offset from there to one block's.
  DEVICE const u8* of_token(int entry, u32 token, int head) const {
    return tiled ? tensor.row(entry, token / 128, head) + tile_row(token) : tensor.row(entry, token, head);
  }
  DEVICE u32 to_block(u32 block) const { return tiled ? tile_column(block) : block; }

  // For V, of_block gives the address of a block's scales, and to_channel the offset from there to one channel's.
  DEVICE const u8* of_block(int entry, u32 block, int head) const {
    return tiled ? tensor.row(entry, 0, head) + tile_column(block) : tensor.row(entry, block, head);
  }
  DEVICE i64 to_channel(u32 channel) const {
    return tiled ? channel / 128 * tensor.token_stride + tile_row(channel) : channel;
  }

 private:
  DEVICE static u32 tile_row(u32 row) { return row % 32 * 16 + row / 32 % 4 * 4; }
  DEVICE static u64 tile_column(u32 column) { return u64{column} / 4 * 512 + column % 4; }
};

// Blocks of keys count from the start of their sequence. In a varlen batch, sequence b's first is start / BLOCK + b.
template <int BLOCK>
DEVICE int block_of_key(const Span& keys, int sequence, u32 key) {
  return (PACKED ? static_cast<u32>(keys.start) / BLOCK + sequence : 0) + key / BLOCK;
}

// In INT8 and INT4, the 16 keys of every 64 whose scores one lane holds share a scale.
DEVICE int group_of_key(const Span& keys, int sequence, u32 key) {
  return 4 * block_of_key<64>(keys, sequence, key) + key % 8 / 2;
}

// Where Q is smoothed, each of a sequence's segments has a mean of its own.
constexpr int SEGMENTS = 8;

DEVICE u32 segment_length(u32 tokens) { return max((tokens + 128 * SEGMENTS - 1) / (128 * SEGMENTS), 1u) * 128; }
