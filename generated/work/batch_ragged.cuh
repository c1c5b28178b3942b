// The Sequence of a ragged batch: each sequence has its own lengths, which are read on the device. Its keys are varlen
// (PackedKeys) or in a KV cache (CachedKeys), and its queries are varlen or dense.
#pragma once

#include "packed.cuh"

template <class Keys>
class RaggedSequence {
 public:
  static constexpr bool IS_RAGGED = true;

  int batch;

  template <class AnyArguments>
  DEVICE Lengths lengths(const AnyArguments& /*args*/) const {
    return own;
  }
  template <class AnyArguments>
  DEVICE Span queries(const AnyArguments& /*args*/) const {
    return {PACKED ? 0 : batch, q_start, own.q_len};
  }
  template <class AnyArguments>
  DEVICE Span keys(const AnyArguments& /*args*/) const {
    return {Keys::SHARE_A_PAGE ? 0 : batch, kv_start, own.kv_len};
  }
  DEVICE i64 corner(const Arguments& /*args*/) const { return own_corner; }

  // Points this at sequence b. Keys past the last query's bound are hidden from every query and may hold NaN, so a walk
  // over keys ends before them.
  template <class AnyArguments>
  DEVICE void become(const AnyArguments& args, u32 b, bool walks_keys = true) {
    const Span q = PACKED ? packed_span(args.q_starts, b, args.q_len) : Span{0, 0, args.q_len},
               kv = Keys::span(args, b);
    batch = static_cast<int>(b), q_start = q.start, kv_start = kv.start;
    own.q_len = q.count, own.kv_len = kv.count;
    own_corner = args.bottom_right ? own.kv_len - own.q_len : 0;
    own.lower = bound(args.lower);
    own.upper = bound(args.upper);
    if (walks_keys) own.kv_len = min(own.kv_len, own.q_len + own.upper);
  }

  DEVICE bool operator==(const RaggedSequence& other) const {  // the bounds follow from the fields compared
    return batch == other.batch && q_start == other.q_start && kv_start == other.kv_start &&
           own.q_len == other.own.q_len && own.kv_len == other.own.kv_len && own_corner == other.own_corner;
  }

  // Points this at a tile's sequence, and sets the tile's first row. Returns false for a gap, which is an index with
  // no rows. Varlen sequence b's tiles begin at index start(b) / TILE + b. That leaves each sequence enough indices and
  // at most one gap, and needs no prefix sum over the lengths. The forward has such a sum instead (deal_ragged.cuh).
  template <class Side>
  DEVICE bool find(const Arguments& args, u32 batch_entry, u32 tile, int& row) {
    const auto first_tile = [&](u32 b) {
      const u32 start = Side::OF_KEYS ? Keys::span(args, b).start : packed_start(args.q_starts, b, args.q_len);
      return start / Side::TILE + b;
    };
    become(args, PACKED ? last_sequence(args.batch, [&](u32 b) { return first_tile(b) <= tile; }) : batch_entry,
           !Side::OF_KEYS);
    const u32 place = PACKED ? tile - first_tile(batch) : tile;
    const int rows = Side::OF_KEYS ? own.kv_len : own.q_len;
    row = static_cast<int>(place * Side::TILE);
    return place < static_cast<u32>(rows + Side::TILE - 1) / Side::TILE;
  }

 private:
  int q_start, kv_start, own_corner;
  Lengths own;

  DEVICE int bound(i64 offset) const {
    const i64 diagonal = offset + own_corner;
    return diagonal < -own.q_len ? -own.q_len : diagonal > own.kv_len ? own.kv_len : static_cast<int>(diagonal);
  }
};
