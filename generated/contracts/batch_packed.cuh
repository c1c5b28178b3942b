// Batch, packed: sequences lie end to end, and arrays on the device say where each starts.
#pragma once

#include "span.cuh"

constexpr bool PACKED = true;

class Sequence {
 public:
  int batch;

  DEVICE Lengths lengths(const Arguments& /*args*/) const { return own; }
  DEVICE Span queries(const Arguments& /*args*/) const { return {0, q_start, own.q_len}; }
  DEVICE Span keys(const Arguments& /*args*/) const { return {0, kv_start, own.kv_len}; }
  DEVICE i64 corner(const Arguments& /*args*/) const { return own_corner; }

  // Becomes the sequence of a tile, and gives the tile's first row; or says that the tile is a gap. Sequence b's tiles
  // begin at start(b) / TILE + b. That leaves each room enough, at most one gap, and needs no pass over the lengths.
  template <class Side>
  DEVICE bool find(const Arguments& args, u32 /*batch_entry*/, u32 tile, int& row) {
    const auto first_tile = [&](u32 b) {
      return static_cast<u32>(Side::OF_KEYS ? start(args.kv_starts, b, args.kv_len)
                                            : start(args.q_starts, b, args.q_len)) /
                 Side::TILE +
             b;
    };
    u32 low = 0;
    NO_UNROLL
    for (u32 high = args.batch; high - low > 1;) {
      const u32 middle = (low + high) / 2;
      (first_tile(middle) <= tile ? low : high) = middle;
    }
    become(args, low, !Side::OF_KEYS);
    const u32 place = tile - first_tile(low), rows = Side::OF_KEYS ? own.kv_len : own.q_len;
    row = static_cast<int>(place * Side::TILE);
    return place < (rows + Side::TILE - 1) / Side::TILE;
  }

 private:
  int q_start, kv_start, own_corner;
  Lengths own;

  // Whatever the arrays hold, no access leaves the tensors.
  DEVICE static int start(const int* starts, u32 b, int tokens) { return max(min(starts[b], tokens), 0); }

  DEVICE int bound(i64 offset) const {
    const i64 diagonal = offset + own_corner;
    return diagonal < -own.q_len ? -own.q_len : diagonal > own.kv_len ? own.kv_len : static_cast<int>(diagonal);
  }

  // Keys past the last query's bound are hidden from all, and may hold NaN, so a walk over keys ends before them.
  DEVICE void become(const Arguments& args, u32 b, bool walks_keys) {
    batch = static_cast<int>(b);
    q_start = start(args.q_starts, b, args.q_len);
    kv_start = start(args.kv_starts, b, args.kv_len);
    own.q_len = max(start(args.q_starts, b + 1, args.q_len) - q_start, 0);
    own.kv_len = max(start(args.kv_starts, b + 1, args.kv_len) - kv_start, 0);
    own_corner = args.bottom_right ? own.kv_len - own.q_len : 0;
    own.lower = bound(args.lower);
    own.upper = bound(args.upper);
    if (walks_keys) own.kv_len = min(own.kv_len, own.q_len + own.upper);
  }
};
