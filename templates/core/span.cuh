// The basic types for addressing tensors: a sequence's rows, a key's slot, a strided tensor, and a sequence's lengths.
#pragma once

#include "../ptx/base.cuh"

DEVICE int clamp(int x, int least, int most) { return max(min(x, most), least); }

// Returns x / divisor without a division, for x below 2^31. `reciprocal` is 2^62 / divisor + 1.
DEVICE u32 quotient(u32 x, u64 reciprocal) {
  return (x * (reciprocal >> 32) + (u64{x} * static_cast<u32>(reciprocal) >> 32)) >> 30;
}

DEVICE u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

// Tokens [start, start + count) of one entry of the batch axis.
struct Span {
  int batch, start, count;

  DEVICE bool has(int token) const { return token >= 0 && token < count; }
};

// Where a key lies in K and V: a page, which is an entry of their batch axis, and a token of it.
struct Slot {
  static constexpr int UNREAD = -1;

  int page, token;
};

// A [batch, token, head, channel] tensor. Strides count elements.
template <class Item>
struct Strided {
  Item* data;
  i64 batch_stride, token_stride, head_stride;

  DEVICE Item* row(i64 batch, i64 token, i64 head) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }

  DEVICE Item* first_row(const Span& span, int head) const { return row(span.batch, span.start, head); }
  DEVICE Strided from_channel(int channel) const { return {data + channel, batch_stride, token_stride, head_stride}; }
};

// Returns CHANNELS of a tile in shared memory, from a multiple of 64 on, as a tile of their own.
template <int CHANNELS, template <int, int> class AnyTile, int ROWS, int COLUMNS>
DEVICE AnyTile<ROWS, CHANNELS>& slice_of(AnyTile<ROWS, COLUMNS>& tile, int first_channel) {
  return *reinterpret_cast<AnyTile<ROWS, CHANNELS>*>(tile.panel[first_channel / 64]);
}

// One sequence's lengths and mask bounds. Query i sees keys i + lower to i + upper, where the mask has those bounds.
struct Lengths {
  int q_len, kv_len, lower, upper;
};
