// TMA on one sequence's rows: what lies past their end reads as zeros, and is not written.
//
// TMA clips only at the end of an axis, and a varlen (packed) sequence ends in the middle of one. So a packed tensor's
// map has a token axis of FAR rows, and two more axes that slide it: one by whole tokens, and one that, at coordinate
// FAR, wraps the 64-bit address back by FAR tokens. Every sequence is addressed so that it ends where the token axis
// does. This is for Hopper only: Blackwell's TMA trusts such extents, and may touch memory past a small tensor.
#pragma once

#include "../ptx/tma.cuh"
#include "span.cuh"

constexpr int FAR = 1 << 30;

// The coordinates of a box, whose map has the token axis before the head axis, or after it if HEADS_FIRST.
template <bool HEADS_FIRST = false>
struct Box {
  int token, head;
  Span span;

  DEVICE void load(void* to, Barrier& full, const TensorMap& map, int channel) const {
    if constexpr (PACKED) {
      tma_load(to, full, map, {channel, second(), third(), span.start + span.count, FAR});
    } else {
      tma_load(to, full, map, channel, second(), third(), span.batch);
    }
  }

  DEVICE void store(const void* from, const TensorMap& map, int channel) const {
    if constexpr (PACKED) {
      tma_store(from, map, {channel, second(), third(), span.start + span.count, FAR});
    } else {
      tma_store(from, map, channel, second(), third(), span.batch);
    }
  }

  DEVICE void prefetch(const TensorMap& map, int channel) const {
    if constexpr (PACKED) {
      tma_prefetch(map, {channel, second(), third(), span.start + span.count, FAR});
    } else {
      tma_prefetch(map, channel, second(), third(), span.batch);
    }
  }

 private:
  DEVICE int slid_token() const { return PACKED ? FAR - span.count + token : token; }
  DEVICE int second() const { return HEADS_FIRST ? head : slid_token(); }
  DEVICE int third() const { return HEADS_FIRST ? slid_token() : head; }
};
