// The Dealer of a ragged batch, which maps an index to a piece of the forward's work, from lengths that only the device
// knows. A CTA first takes a census: it counts the pieces of each "district", a range of sequences. A warp then finds a
// piece by its district, and by measuring that district's sequences again, 32 at a time.
//
// A sequence whose rows fit one tile is "flat". It reads each key once, and so is bound by memory, while a "tall" one is
// bound by the tensor cores. Indices interleave the pieces of the two, so that both run side by side on different SMs.
#pragma once

#include "../forward/partial.cuh"

// Returns the sum of x over the lanes before this one, and leaves the sum over all lanes in x.
DEVICE u32 sum_before(u32& x) {
  u32 before = 0;
  UNROLL
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    const u32 others = shuffle_bits_xor(x, lanes);
    before += lane_index() & lanes ? others : 0, x += others;
  }
  return before;
}

DEVICE Backlog sum_over_lanes(Backlog backlog) {
  UNROLL
  for (int lanes = 1; lanes < 32; lanes *= 2) {
    backlog.add({shuffle_xor(backlog.blocks, lanes), shuffle_xor(backlog.shortest, lanes),
                 shuffle_xor(backlog.longest, lanes)});
  }
  return backlog;
}

// An Extent measures sequence b. It has no tiles if b is past the batch, or if the sequence is left to decode.
struct Extent {
  Work work;
  u32 head_tiles;

  DEVICE Extent(const Arguments& args, u32 b) {
    work.sequence.become(args, min(b, args.batch - 1));
    const int queries = work.sequence.queries(args).count;
    head_tiles = b < args.batch && queries > args.few_queries ? ceil_div(packing_of(args).rows(queries), Side::TILE) : 0;
  }

  DEVICE bool is_flat() const { return head_tiles == 1; }

  DEVICE Demand demand(const Arguments& args) const {
    return {args, work, head_tiles * args.heads, 0, static_cast<int>(head_tiles - 1) * Side::TILE};
  }

  // Returns one of the sequence's tiles. Heads are taken in sections of about two waves, which share their keys in L2.
  // Within a section, the tiles that a causal mask makes the longest go first.
  DEVICE Work tile(const Arguments& args, u32 index) const {
    u32 first_head = 0, heads = args.heads;
    if (heads * head_tiles >= 4 * args.takers) {
      const u32 section_heads = min(ceil_div(2 * args.takers, head_tiles), heads);
      first_head = index / head_tiles / section_heads * section_heads;
      if (heads - first_head < section_heads) first_head -= section_heads;  // the last section takes the spare heads
      heads = heads - first_head < 2 * section_heads ? heads - first_head : section_heads;
    }
    const u32 place = index - first_head * head_tiles;
    Work found = work;
    found.row = static_cast<int>(head_tiles - 1 - place / heads) * Side::TILE;
    found.head = (first_head + place % heads) * packing_of(args).heads, found.kv_head = found.head / args.group;
    found.read_descales(args, work.sequence.batch, found.kv_head);
    found.blocks = Path<Side>::count(args, found);
    return found;
  }
};

class Dealer {
 public:
  static constexpr int DISTRICTS = 16;

  // Where a warp last found a piece: 32 sequences from `sequence` on, and the pieces and slots that come before them.
  // A CTA's indices only rise, so its next search starts here.
  struct Bookmark {
    u32 sequence = 0, pieces = 0, slots = 0;
    bool is_flat = false;
  };

  // All WARPS warps of a CTA call this, with `backlogs` in shared memory. Only warp 0 may deal without a further barrier.
  template <int WARPS>
  DEVICE void take_census(const Arguments& args, Backlog (&backlogs)[DISTRICTS]) {
    const int warp = thread_index() / 32, lane = lane_index();
    float own_rate = 0.f;
    if (SPLITS_KEYS && args.slots) {
      NO_UNROLL
      for (int district = warp; district < DISTRICTS; district += WARPS) {
        Backlog backlog;
        each_extent(args, district, [&](const Extent& extent) { backlog.add(extent.demand(args).backlog()); });
        backlog = sum_over_lanes(backlog);
        if (lane == 0) backlogs[district] = backlog;
      }
      sync_cta();
      own_rate = sum_over_lanes(lane < DISTRICTS ? backlogs[lane] : Backlog{}).parts_per_block(args);
    }
    NO_UNROLL
    for (int district = warp; district < DISTRICTS; district += WARPS) {
      Counts counts = {};
      each_extent(args, district, [&](const Extent& extent) {
        const Cut cut = extent.demand(args).cut(own_rate);
        (extent.is_flat() ? counts.flat : counts.tall) += cut.pieces(), counts.slots += cut.slots();
      });
      counts.sum_before();
      if (lane == 0) before[district] = counts;
    }
    sync_cta();
    if (warp > 0) return;
    Counts all = lane < DISTRICTS ? before[lane] : Counts{};
    const Counts earlier = all.sum_before();
    if (lane <= DISTRICTS) before[lane] = earlier;
    if (lane == 0) parts_per_block = own_rate, tall_share = share_of_tall(args, all);
    if (lane == 0 && cta_index() == 0) note_slots(args, all.slots);
    sync_warp();
  }

  DEVICE u32 pieces(const Arguments& /*args*/) const { return before[DISTRICTS].tall + before[DISTRICTS].flat; }

  // Returns a piece. It has no blocks past the last index, and is a gap where a short tile lacks the index's part. A
  // whole warp must call this.
  DEVICE Work deal(const Arguments& args, u32 index, Bookmark& mark) const {
    if (index >= pieces(args)) return {};
    const bool is_flat = tall_before(index + 1) == tall_before(index);
    const u32 wanted = is_flat ? index - tall_before(index) : tall_before(index);
    const u32 district = count_bits(lanes_where(before[min(lane_index(), DISTRICTS)].of(is_flat) <= wanted)) - 1;
    if (is_flat != mark.is_flat || mark.sequence < district * district_size(args)) {
      mark = {district * district_size(args), before[district].of(is_flat), before[district].slots, is_flat};
    }
    NO_UNROLL
    for (; mark.sequence < args.batch; mark.sequence += 32) {
      const Extent own(args, mark.sequence + lane_index());
      const Cut cut = own.demand(args).cut(parts_per_block);
      u32 count = own.is_flat() == is_flat ? cut.pieces() : 0, slots = cut.slots();
      const u32 first = mark.pieces + sum_before(count), first_slot = mark.slots + sum_before(slots);
      if (wanted < mark.pieces + count) {
        const int holder = count_bits(lanes_where(first <= wanted)) - 1;
        const auto its = [&](u32 x) -> u32 { return shuffle(static_cast<int>(x), holder); };
        return piece_of(args, mark.sequence + holder, {its(cut.whole), its(cut.rest), its(cut.parts), its(cut.part_blocks)},
                        wanted - its(first), its(first_slot));
      }
      mark.pieces += count, mark.slots += slots;
    }
    Work gap = {};  // the lengths have changed under the kernel
    gap.blocks = Work::GAP;
    return gap;
  }

 private:
  static constexpr u32 ONE = 1 << 16;

  struct Counts {
    u32 tall, flat, slots;

    DEVICE u32 of(bool is_flat) const { return is_flat ? flat : tall; }
    DEVICE Counts sum_before() { return {::sum_before(tall), ::sum_before(flat), ::sum_before(slots)}; }
  };

  Counts before[DISTRICTS + 1];  // what comes before each district, and then the totals
  float parts_per_block;
  u32 tall_share;  // the share of indices that go to tall pieces while any are left, in units of 1 / ONE

  DEVICE static u32 district_size(const Arguments& args) { return ceil_div(args.batch, 32 * DISTRICTS) * 32; }

  template <class Visit>
  DEVICE static void each_extent(const Arguments& args, u32 district, Visit visit) {
    const u32 end = min((district + 1) * district_size(args), args.batch);
    NO_UNROLL
    for (u32 b = district * district_size(args) + lane_index(); b < end; b += 32) visit(Extent(args, b));
  }

  // Tall pieces are spread among the flat ones, but the last must begin early enough to end with them. So the fewer
  // waves they make, the sooner they are all dealt.
  DEVICE static u32 share_of_tall(const Arguments& args, const Counts& all) {
    const float tall = fmaxf(static_cast<float>(all.tall), 1.f);
    const float flat = static_cast<float>(all.flat) * fmaxf(1.f - 0.75f * args.takers * fast_reciprocal(tall), 0.f);
    return min(static_cast<u32>(ONE * tall * fast_reciprocal(tall + flat)) + 2, ONE);
  }

  DEVICE u32 tall_before(u32 index) const {
    return min(static_cast<u32>((u64{index} * tall_share + ONE - 1) / ONE), before[DISTRICTS].tall);
  }

  DEVICE static Work piece_of(const Arguments& args, u32 b, const Cut& cut, u32 piece, u32 first_slot) {
    u32 part = 0;
    const u32 tile = cut.tile_of(piece, part);
    Work work = Extent(args, b).tile(args, tile);
    if (SPLITS_KEYS && tile >= cut.whole) take_part(args, work, cut, part, first_slot + (tile - cut.whole) * cut.parts);
    return work;
  }
};
