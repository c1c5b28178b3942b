// A tile walks in "steps": one for each of its blocks, for each of the heads that it walks. Where whole tiles would
// leave SMs idle, the longest are split into "parts", which are ranges of steps. split.cuh lists the parts before a
// sweep, each part leaves its gradients in a "slot" of FP32 partials, and join.cuh adds a tile's slots in order.
#pragma once

#include "../work/order.cuh"

// What a CTA takes at a time: the steps [begin, end) of the tile with this index in work_at's order.
struct alignas(16) SweepPart {
  static constexpr int WHOLE = -1;

  u32 tile;
  int begin, end;
  int slot;  // WHOLE if this is the tile's only part, which stores the gradients themselves
};

// A tile that has several parts. Their slots are consecutive.
struct alignas(16) SplitTile {
  Band<true, true> band;  // a side that the mask leaves open has a bound that hides nothing
  Span span;
  int head, row, first_slot, parts;
};

// One sweep's list of parts, in the workspace. It covers the tiles from args.leading_tiles on.
struct Splits {
  u32 part_count, tile_count;
  u32 taken;     // counts the parts that persistent CTAs have drawn
  float v_gain;  // dropout's factor for dV
  SweepPart parts[MOST_LISTED_TILES + MOST_SLOTS];
  SplitTile tiles[MOST_SLOTS / 2];
};
static_assert(sizeof(Splits) == SPLITS_BYTES, "the launch descriptor must reserve the list's size");

DEVICE Splits& splits_at(u8* address) { return *reinterpret_cast<Splits*>(address); }

// Returns the part at a place in the sweep's order. Past the last, its tile is not below args.tiles. The end of a whole
// tile may lie beyond its steps.
DEVICE SweepPart part_at(const Arguments& args, u32 index) {
  if (index < args.leading_tiles) return {index, 0, 0x7fffffff, SweepPart::WHOLE};
  const u32 listed = index - args.leading_tiles;
  const bool exists = args.splits && listed < splits_at(args.splits).part_count;
  return exists ? splits_at(args.splits).parts[listed] : SweepPart{args.tiles, 0, 0, SweepPart::WHOLE};
}
