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
    // A launch that splits no tile has code of its own, in one stretch, since each jump can miss the instruction cache.
    if (!SPLITS_KEYS || __builtin_expect(!args.slots, 1))
      return deal_from({args.tiles, 0, 1, 0}, args, hand, place, mark, false);
    const int last_row = static_cast<int>(args.head_tiles - 1) * Side::TILE - args.lead;
    const Demand demand(args, {}, args.tiles, -args.lead, last_row);
    const Cut cut = demand.cut(demand.backlog().part_blocks(args));
    if (labels && hand == 0 && place == 0) note_slots(args, cut.slots());
    return deal_from(cut, args, hand, place, mark, labels);
  }

 private:
  DEVICE static Work deal_from(const Cut& cut, const Arguments& args, u32 hand, u32 place, Bookmark& mark,
                               bool labels) {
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
    const u32 tile = piece < cut.whole ? piece : cut.tile_of(piece, part);
    Work work = work_at<Side>(args, tile);
    Path<Side>::skip_hidden<32>(args, work);
    if (piece >= cut.whole) take_part(args, work, cut, part, (tile - cut.whole) * cut.parts, labels);
    return work;
  }
};
