// The Dealer of a dense batch, which maps an index to a "hand": up to most_hand() pieces of the forward's work, which
// one CTA takes at once. deal_ragged.cuh has the same interface.
#pragma once

#include "../forward/partial.cuh"
#include "order.cuh"

struct Dealer {
  struct Bookmark {
    u32 hands;  // the count of all hands, once one has been dealt
  };

  // Returns the piece at one place of a hand. It has no blocks past the last hand, and is a gap where the hand has no
  // such piece. One thread for each piece must set `labels`.
  DEVICE static Work deal(const Arguments& args, u32 hand, u32 place, Bookmark& mark, bool labels) {
    const Cut cut = cut_of(args);
    if (SPLITS_KEYS && labels && hand == 0 && place == 0) note_slots(args, cut.slots());
    u32 piece = hand, part = 0;
    mark.hands = cut.pieces();
    if (most_hand(args) > 1) {
      // A CTA takes one piece of each wave. Odd waves run backwards, so that it gets both long and short tiles.
      const u32 wave = hand / cta_count() * most_hand(args) + place, seat = hand % cta_count();
      piece = wave * cta_count() + (wave % 2 ? cta_count() - 1 - seat : seat);
      mark.hands = ceil_div(cut.pieces(), cta_count() * most_hand(args)) * cta_count();
    }
    if (hand >= mark.hands) return {};
    if (place >= most_hand(args) || piece >= cut.pieces()) return Work::gap();
    const u32 tile = !SPLITS_KEYS || __builtin_expect(piece < cut.whole, 1) ? piece : cut.tile_of(piece, part);
    Work work = work_at<Side>(args, tile);
    Path<Side>::skip_hidden<32>(args, work);
    if (SPLITS_KEYS && __builtin_expect(tile >= cut.whole, 0))
      take_part(args, work, cut, part, (tile - cut.whole) * cut.parts, labels);
    return work;
  }

 private:
  DEVICE static Cut cut_of(const Arguments& args) {
    if (!SPLITS_KEYS || __builtin_expect(!args.slots, 1)) return {args.tiles, 0, 1, 0};
    const int last_row = static_cast<int>(args.head_tiles - 1) * Side::TILE - args.lead;
    const Demand demand(args, {}, args.tiles, -args.lead, last_row);
    return demand.cut(demand.backlog().part_blocks(args));
  }
};
