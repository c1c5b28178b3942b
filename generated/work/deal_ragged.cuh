// The Dealer of a ragged batch, which maps an index to a hand of the forward's work, from lengths that only the device
// knows. A warp measures 32 sequences at once. For a larger batch, a CTA first takes a census: it counts the hands of
// each "district", a range of sequences. A warp then finds a hand by its district, and measures only that again.
//
// A sequence whose rows fit one tile is "flat". It reads each key once, and so is bound by memory, while a "tall" one
// is bound by the tensor cores. Indices interleave the hands of the two, so that both run side by side on different
// SMs.
#pragma once

#include "../forward/partial.cuh"

// Finding a hand takes a few microseconds, so a hand holds as many short pieces of a sequence as have this many keys.
constexpr int HAND_KEYS = (1 << 17) / (HEAD_DIM + V_HEAD_DIM);

DEVICE u32 of_lane(u32 x, u32 lane) { return shuffle(static_cast<int>(x), static_cast<int>(lane)); }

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
    const auto other = [&](float x) { return shuffle_xor(x, lanes); };
    backlog.add({other(backlog.tiles), other(backlog.blocks), other(backlog.most_blocks), other(backlog.row_blocks),
                 other(backlog.longest)});
  }
  return backlog;
}

// Counts of the hands of tall and of flat sequences, and of the slots that their parts take.
struct Counts {
  u32 tall = 0, flat = 0, slots = 0;

  DEVICE u32 of(bool is_flat) const { return is_flat * flat + !is_flat * tall; }
  DEVICE void add(const Counts& other) { tall += other.tall, flat += other.flat, slots += other.slots; }
  DEVICE Counts sum_before() { return {::sum_before(tall), ::sum_before(flat), ::sum_before(slots)}; }
};

// A Turn says which hand an index stands for: its kind, and its rank among those of that kind.
struct Turn {
  bool is_flat;
  u32 rank;

  // Tall hands are spread among the flat ones, but the last must begin early enough to end with them. So the fewer
  // waves they make, the sooner they are all dealt.
  DEVICE Turn(const Arguments& args, const Counts& all, u32 index) {
    constexpr u32 ONE = 1 << 16;
    const float tall = fmaxf(static_cast<float>(all.tall), 1.f);
    const float flat = static_cast<float>(all.flat) * fmaxf(1.f - 0.75f * args.takers * fast_reciprocal(tall), 0.f);
    const u32 tall_share = min(static_cast<u32>(ONE * tall * fast_reciprocal(tall + flat)) + 2, ONE);
    const auto tall_before = [&](u64 i) { return min(static_cast<u32>((i * tall_share + ONE - 1) / ONE), all.tall); };
    is_flat = tall_before(index + 1) == tall_before(index);
    rank = is_flat ? index - tall_before(index) : tall_before(index);
  }
};

// An Extent measures sequence b. It has no tiles if b is past the batch, or if the sequence is left to decode.
struct Extent {
  Work work;
  u32 head_tiles;

  DEVICE Extent(const Arguments& args, u32 b) {
    work.sequence.become(args, min(b, args.batch - 1));
    const int queries = work.sequence.queries(args).count;
    head_tiles =
        b < args.batch && queries > args.few_queries ? ceil_div(packing_of(args).rows(queries), Side::TILE) : 0;
  }

  DEVICE Demand demand(const Arguments& args) const {
    return {args, work, head_tiles * args.heads, 0, static_cast<int>(head_tiles - 1) * Side::TILE};
  }

  DEVICE Counts counts(const Arguments& args, const Demand& demand, const Cut& cut) const {
    const u32 fitting = !DEALS_HANDS || cut.parts > 1 ? 1 : HAND_KEYS / Side::BLOCK / demand.longest_tile;
    const u32 hands = ceil_div(cut.pieces(), max(min(fitting, most_hand(args)), 1u));
    return {head_tiles == 1 ? 0 : hands, head_tiles == 1 ? hands : 0, cut.slots()};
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
    Path<Side>::skip_hidden<32>(args, found);
    return found;
  }
};

class Dealer {
 public:
  static constexpr int DISTRICTS = 16;

  // Where a warp last found a hand: the 32 sequences from `sequence` on, and what comes before them. A CTA's indices
  // only rise, so its next search starts here.
  struct Bookmark {
    u32 hands;  // the count of all hands, once one has been dealt
    u32 sequence = 0;
    Counts before;
  };

  DEVICE static bool needs_census(const Arguments& args) { return args.batch > 32; }

  // All WARPS warps of a CTA call this, with `backlogs` in shared memory.
  template <int WARPS>
  DEVICE void take_census(const Arguments& args, Backlog (&backlogs)[DISTRICTS]) {
    const int warp = uniform(thread_index() / 32), lane = lane_index();
    u32 chosen_blocks = 1;
    if (SPLITS_KEYS && args.slots) {
      NO_UNROLL
      for (int district = warp; district < DISTRICTS; district += WARPS) {
        Backlog backlog;
        each_extent(args, district, [&](const Extent& extent) { backlog.add(extent.demand(args).backlog()); });
        backlog = sum_over_lanes(backlog);
        if (lane == 0) backlogs[district] = backlog;
      }
      sync_cta();
      chosen_blocks = sum_over_lanes(lane < DISTRICTS ? backlogs[lane] : Backlog{}).part_blocks(args);
    }
    NO_UNROLL
    for (int district = warp; district < DISTRICTS; district += WARPS) {
      Counts counts;
      each_extent(args, district, [&](const Extent& extent) {
        const Demand demand = extent.demand(args);
        counts.add(extent.counts(args, demand, demand.cut(chosen_blocks)));
      });
      counts.sum_before();
      if (lane == 0) districts[district] = counts;
    }
    if (thread_index() == 0) part_blocks = chosen_blocks;
    sync_cta();
  }

  // Returns the piece at one place of a hand, as deal_dense.cuh describes. A whole warp must call this, with one hand.
  DEVICE Work deal(const Arguments& args, u32 hand, u32 place, Bookmark& mark, bool labels) const {
    const Holder holder = find_holder(args, hand, mark);
    const u32 piece = holder.rank + place * holder.hands;
    if (hand >= mark.hands) return {};
    if (piece >= holder.cut.pieces()) return Work::gap();
    u32 part = 0;
    const u32 tile = holder.cut.tile_of(piece, part),
              first_slot = holder.first_slot + (tile - holder.cut.whole) * holder.cut.parts;
    Work work = Extent(args, holder.sequence).tile(args, tile);
    if (SPLITS_KEYS && tile >= holder.cut.whole) take_part(args, work, holder.cut, part, first_slot, labels);
    return work;
  }

 private:
  // The sequence that holds a hand, and the hand's rank among that sequence's. It has no pieces if there is none.
  struct Holder {
    u32 sequence, rank, hands, first_slot;
    Cut cut;
  };

  Counts districts[DISTRICTS];
  u32 part_blocks;

  DEVICE static u32 district_size(const Arguments& args) { return ceil_div(args.batch, 32 * DISTRICTS) * 32; }

  template <class Visit>
  DEVICE static void each_extent(const Arguments& args, u32 district, Visit visit) {
    const u32 end = min((district + 1) * district_size(args), args.batch);
    NO_UNROLL
    for (u32 b = district * district_size(args); b < end; b += 32) visit(Extent(args, b + lane_index()));
  }

  // Moves the bookmark to the start of a hand's district, unless it lies between that and the hand. Returns the totals.
  DEVICE Counts find_district(const Arguments& args, u32 hand, Bookmark& mark) const {
    Counts all = lane_index() < DISTRICTS ? districts[lane_index()] : Counts{};
    const Counts before = all.sum_before();
    const Turn turn(args, all, hand);
    const u32 district = count_bits(lanes_where(lane_index() < DISTRICTS && before.of(turn.is_flat) <= turn.rank)) - 1;
    if (any_lane(mark.sequence < district * district_size(args) || mark.before.of(turn.is_flat) > turn.rank)) {
      mark.sequence = district * district_size(args);
      mark.before = {of_lane(before.tall, district), of_lane(before.flat, district), of_lane(before.slots, district)};
    }
    return all;
  }

  // The votes tell ptxas that the loop does not diverge.
  DEVICE Holder find_holder(const Arguments& args, u32 hand, Bookmark& mark) const {
    Counts all = needs_census(args) ? find_district(args, hand, mark) : Counts{};
    mark.hands = uniform(all.tall + all.flat);
    if (needs_census(args) && hand > 0 && hand >= mark.hands) return {};
    NO_UNROLL
    for (;; mark.sequence += 32) {
      const Extent own(args, mark.sequence + lane_index());
      const Demand demand = own.demand(args);
      u32 chosen_blocks = needs_census(args) ? part_blocks : 1;
      if (SPLITS_KEYS && args.slots && !needs_census(args))
        chosen_blocks = sum_over_lanes(demand.backlog()).part_blocks(args);
      const Cut cut = demand.cut(chosen_blocks);
      const Counts counts = own.counts(args, demand, cut);
      Counts end = counts, first = end.sum_before();
      if (!needs_census(args)) all = end;
      mark.hands = uniform(all.tall + all.flat);
      if (hand == 0 && thread_index() == 0) note_slots(args, all.slots);

      const Turn turn(args, all, hand);
      first.add(mark.before), end.add(mark.before);
      if (any_lane(turn.rank < end.of(turn.is_flat))) {
        const int lane = count_bits(lanes_where(first.of(turn.is_flat) <= turn.rank)) - 1;
        const auto its = [&](u32 x) { return of_lane(x, lane); };
        return {mark.sequence + lane,
                its(turn.rank - first.of(turn.is_flat)),
                its(counts.of(turn.is_flat)),
                its(first.slots),
                {its(cut.whole), its(cut.rest), its(cut.parts), its(cut.part_blocks)}};
      }
      if (hand >= mark.hands || mark.sequence + 32 >= args.batch) return {};  // or the lengths changed under the kernel
      mark.before = end;
    }
  }
};
