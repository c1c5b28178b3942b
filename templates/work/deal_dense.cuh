// The Dealer of a dense batch, which maps an index to a piece of the forward's work. deal_ragged.cuh has the same
// interface.
#pragma once

#include "../forward/partial.cuh"
#include "order.cuh"

class Dealer {
 public:
  struct Bookmark {};

  // Call this before dealing any piece. Thread 0 must be among the callers.
  DEVICE void plan(const Arguments& args) {
    const int last_row = static_cast<int>(args.head_tiles - 1) * Side::TILE - args.lead;
    const Demand demand(args, {}, args.tiles, -args.lead, last_row);
    cut = demand.cut(SPLITS_KEYS && args.slots ? demand.backlog().parts_per_block(args) : 0.f);
    if (cta_index() == 0 && thread_index() == 0) note_slots(args, cut.slots());
  }

  DEVICE u32 pieces(const Arguments& args) const { return SPLITS_KEYS ? cut.pieces() : args.tiles; }

  // Returns a piece. It has no blocks past the last index, and is a gap where a short tile lacks the index's part.
  DEVICE Work deal(const Arguments& args, u32 index, Bookmark& /*bookmark*/) const {
    if (index >= pieces(args)) return {};
    u32 part = 0;
    const u32 tile = SPLITS_KEYS ? cut.tile_of(index, part) : index;
    Work work = work_at<Side>(args, tile);
    if (SPLITS_KEYS && tile >= cut.whole) take_part(args, work, cut, part, (tile - cut.whole) * cut.parts);
    return work;
  }

 private:
  Cut cut;
};
