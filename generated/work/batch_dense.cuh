// The Sequence of a dense batch: every sequence has the same lengths, and its own entry of the batch axis.
// batch_ragged.cuh has the same interface.
#pragma once

#include "../core/span.cuh"

struct Sequence {
  static constexpr bool IS_RAGGED = false;

  int batch;

  DEVICE bool operator==(const Sequence& other) const { return batch == other.batch; }

  template <class AnyArguments>
  DEVICE Lengths lengths(const AnyArguments& args) const {
    return {args.q_len, args.kv_len, args.lower, args.upper};
  }
  template <class AnyArguments>
  DEVICE Span queries(const AnyArguments& args) const {
    return {batch, 0, args.q_len};
  }
  template <class AnyArguments>
  DEVICE Span keys(const AnyArguments& args) const {
    return {batch, 0, args.kv_len};
  }
  // Returns the shift that aligns the mask's diagonal bottom-right. Here the arguments' offsets already include it.
  DEVICE i64 corner(const Arguments& /*args*/) const { return 0; }

  template <class AnyArguments>
  DEVICE void become(const AnyArguments& /*args*/, u32 b) {
    batch = static_cast<int>(b);
  }

  // Points this at a tile's sequence, and sets the tile's first row. Tiles start args.lead rows before the sequence, so
  // that the partly filled tile is the first, which a causal mask makes the cheapest.
  template <class Side>
  DEVICE bool find(const Arguments& args, u32 batch_entry, u32 tile, int& row) {
    batch = batch_entry;
    row = static_cast<int>(tile) * (Side::TILE << stretch_log2(args)) - args.lead;
    return true;
  }
};
