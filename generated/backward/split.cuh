// The launch that splits a sweep's tiles into parts (parts.cuh), from the true lengths and masks. It is one CTA, with a
// thread for each tile, and runs beside `prepare`.
//
// It picks one size for the sweep, near a CTA's even share of all steps. A longer tile gives "full" parts of that size,
// each of which occupies a CTA to the end, and a "rest"; a shorter tile is all rest. The other CTAs draw the rests,
// longest first. Every tile is cut at the same steps, so parts that run together read the same rows and share L2. There
// are no more full parts than CTAs, and so at most two slots for each CTA, whatever the lengths.
#pragma once

#include "sweep.cuh"

static_assert(MOST_LISTED_TILES == 32 * 32, "each warp tries one size, and each lane counts one class of lengths");

struct SplitShared {
  int steps[MOST_LISTED_TILES];
  int counts[32][32], warp_totals[2][32];
  int sizes[32];
  float times[32];
};

template <class Value, class Combine>
DEVICE Value across_warp(Value x, Combine combine) {
  UNROLL
  for (int lanes = 1; lanes < 32; lanes *= 2) x = combine(x, shuffle(x, lane_index() ^ lanes));
  return x;
}

template <class Value>
DEVICE Value sum_across_warp(Value x) {
  return across_warp(x, [](Value a, Value b) { return a + b; });
}

// Sums x over the CTA's earlier threads, and over all of them.
struct PrefixSum {
  int earlier, total;

  DEVICE PrefixSum(int x, int (&warp_totals)[32]) {
    int running = x;
    UNROLL
    for (int lanes = 1; lanes < 32; lanes *= 2) {
      const int below = shuffle(running, max(lane_index() - lanes, 0));
      running += lane_index() >= lanes ? below : 0;
    }
    if (lane_index() == 31) warp_totals[thread_index() / 32] = running;
    sync_cta();
    const int of_warp = warp_totals[lane_index()];
    earlier = running - x + sum_across_warp(lane_index() < thread_index() / 32 ? of_warp : 0);
    total = sum_across_warp(of_warp);
  }
};

// A tile's steps as full parts and a rest. Only an index that has no tile has no rest.
struct Division {
  int fulls, rest;

  DEVICE Division(int steps, int size) : fulls(max(steps - 1, 0) / size), rest(steps - fulls * size) {}

  DEVICE int slots() const { return fulls ? fulls + 1 : 0; }
};

constexpr float NEVER = 0x1p120f;

// The whole warp estimates the time, in steps, that the sweep and the join take with parts of this size. Returns NEVER
// if the slots do not suffice, or if the rests cannot end with the full parts. For that they must fit in sum, and a CTA
// has time for at most k of those that take over 1 / (k + 1) of a full part's time.
DEVICE float time_with(const Arguments& args, const SplitShared& shared, int tiles, int size) {
  constexpr int MOST_K = 8;
  const auto deadline = static_cast<float>(size) + PART_STEPS;
  int fulls = 0, slots = 0, longer[MOST_K] = {};
  float rests = 0.f;
  NO_UNROLL
  for (int first = 0; first < tiles; first += 32) {
    const Division tile(shared.steps[first + lane_index()], size);
    const float rest = tile.rest ? static_cast<float>(tile.rest) + PART_STEPS : 0.f;
    fulls += tile.fulls, slots += tile.slots(), rests += rest;
    UNROLL
    for (int k = 1; k <= MOST_K; k++) longer[k - 1] += count_bits(lanes_where(rest * (k + 1) > deadline));
  }
  const int others = static_cast<int>(args.takers) - sum_across_warp(fulls);
  slots = sum_across_warp(slots);
  bool fits = sum_across_warp(rests) <= others * deadline && slots <= args.slots;
  UNROLL
  for (int k = 1; k <= MOST_K; k++) fits &= longer[k - 1] <= k * others;
  return fits || !slots ? deadline + slots * (args.slot_sixteenths / 16.f) / args.takers : NEVER;
}

struct SplitChoice {
  int size;
  bool sorts;  // Tiles that are all far shorter than a share end evenly in any order, and keep the one that suits L2.
};

// The warps try sizes from the even share up to the longest tile, which splits nothing, most closely near the share.
DEVICE SplitChoice choose_size(const Arguments& args, SplitShared& shared, int tiles) {
  float total = 0.f;
  int longest = 0;
  NO_UNROLL
  for (int i = lane_index(); i < tiles; i += 32) {
    total += shared.steps[i] ? static_cast<float>(shared.steps[i]) + PART_STEPS : 0.f;
    longest = max(longest, shared.steps[i]);
  }
  longest = max(across_warp(longest, [](int a, int b) { return max(a, b); }), 1);
  const float share = fmaxf(sum_across_warp(total) / args.takers, PART_STEPS);
  const int warp = thread_index() / 32;
  const float size = share * fast_exp2(fast_log2(longest / share) * (warp * warp) / (31 * 31));
  const int tried = warp == 31 || fmaxf(size, share) >= longest ? longest : static_cast<int>(size) + 1;
  const float time = time_with(args, shared, tiles, tried);
  if (lane_index() == 0) shared.sizes[warp] = tried, shared.times[warp] = time;
  sync_cta();
  const float least = across_warp(shared.times[lane_index()], [](float a, float b) { return fminf(a, b); });
  const int best = shared.times[lane_index()] == least ? shared.sizes[lane_index()] : 0;
  return {across_warp(best, [](int a, int b) { return max(a, b); }), 2.f * longest > share};
}

// Sorts the tiles by their classes, from 0 to 31, keeping their order within each. A tile of class -1 is left out.
struct Rank {
  int place, count;

  DEVICE Rank(SplitShared& shared, int own_class) {
    const int warp = thread_index() / 32;
    u32 alike = 0;
    NO_UNROLL
    for (int c = 0; c < 32; c++) {
      const u32 lanes = lanes_where(own_class == c);
      if (own_class == c) alike = lanes;
      if (lane_index() == c) shared.counts[c][warp] = count_bits(lanes);
    }
    sync_cta();
    const PrefixSum sum(shared.counts[warp][lane_index()], shared.warp_totals[0]);
    shared.counts[warp][lane_index()] = sum.earlier;
    sync_cta();
    place = shared.counts[max(own_class, 0)][warp] + count_bits(alike & low_bits(lane_index())), count = sum.total;
  }
};

// Describes a tile for the join, except for its slots, and returns its steps. An index that has no tile has none.
template <class Sweep>
DEVICE int describe_tile(const Arguments& args, u32 index, SplitTile& tile) {
  Work work = work_at<Sweep>(args, index);
  Path<Sweep>::template skip_hidden<1>(args, work);
  const auto band = band_of<Sweep>(args, work);
  tile.band = {band.rows, band.columns, band.HAS_LOWER ? band.lower : -band.rows,
               band.HAS_UPPER ? band.upper : band.columns};
  tile.span = Sweep::own_span(args, work), tile.head = Sweep::own_head(work), tile.row = work.row;
  return max(work.blocks, 0) * Sweep::members(args);
}

// The kernel's body. args.sweep says which of the variant's sweeps the arguments are for.
template <class... Sweeps>
DEVICE void list_parts(const Arguments& args) {
  SplitShared& shared = shared_memory<SplitShared>();
  begin_beside_earlier();
  const u32 index = args.leading_tiles + thread_index();
  SplitTile tile = {};
  int sweep = 0, steps = 0;
  ((steps += sweep++ == args.sweep ? describe_tile<Sweeps>(args, index, tile) : 0), ...);
  shared.steps[thread_index()] = steps;
  sync_cta();

  const auto [size, sorts] = choose_size(args, shared, static_cast<int>(args.tiles - args.leading_tiles));
  const Division division(steps, size);
  const int shortness = sorts ? min(static_cast<int>(32.f * (size - division.rest) / size), 31) : 0;
  const Rank rank(shared, steps ? shortness : -1);
  const PrefixSum before(division.fulls | (division.fulls > 0) << 16, shared.warp_totals[1]);  // two counts in one
  const int fulls_before = before.earlier & 0xffff, splits_before = before.earlier >> 16, fulls = before.total & 0xffff;
  tile.first_slot = fulls_before + splits_before, tile.parts = division.slots();

  Splits& splits = splits_at(args.splits);
  if (thread_index() == 0) {
    splits.part_count = fulls + rank.count, splits.tile_count = before.total >> 16;
    splits.taken = 0, splits.v_gain = Dropout::gain(args);
  }
  NO_UNROLL
  for (int i = 0; i < division.fulls; i++) {
    splits.parts[fulls_before + i] = {index, i * size, (i + 1) * size, tile.first_slot + i};
  }
  const int last_slot = division.fulls ? tile.first_slot + division.fulls : SweepPart::WHOLE;
  if (steps) splits.parts[fulls + rank.place] = {index, steps - division.rest, steps, last_slot};
  if (division.fulls) splits.tiles[splits_before] = tile;
  end_beside_earlier();
}
