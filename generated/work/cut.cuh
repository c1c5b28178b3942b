// Split-KV for the forward: decides which tiles to split, and into how many parts. The cuts follow from the lengths
// alone, never from timing, so results repeat bit for bit.
//
// A "wave" is one tile for each of args.takers CTAs. Tiles that fill whole waves are left whole. The rest would leave
// CTAs idle, so they are cut into parts of at most one common size. Each part takes one slot of the workspace, and the
// size is large enough for args.slots to suffice however long the sequences are. forward/join.cuh joins the parts.
#pragma once

#include "work.cuh"

constexpr u32 MOST_PARTS = 128;

// The first `whole` of some tiles are not split. Each of the `rest` has `parts` parts of `part_blocks` blocks.
struct Cut {
  u32 whole, rest, parts, part_blocks;

  DEVICE u32 slots() const { return parts > 1 ? rest * parts : 0; }
  DEVICE u32 pieces() const { return whole + rest * parts; }

  // Returns the tile of a piece, and sets its part. Tiles take each part together, since they may share its keys in L2.
  // The last parts are the shortest, and fill what the others leave.
  DEVICE u32 tile_of(u32 piece, u32& part) const {
    part = piece < whole + rest ? 0 : (piece - whole) / rest;
    return piece - part * rest;
  }
};

// A Backlog sums up the tiles that might be split.
struct Backlog {
  float tiles = 0.f, blocks = 0.f;
  float most_blocks = 0.f;  // what `blocks` would be if each tile were as long as its sequence's longest
  float row_blocks = 0.f;   // each tile's rows times its blocks
  float longest = 0.f;

  DEVICE void add(const Backlog& other) {
    tiles += other.tiles, blocks += other.blocks, most_blocks += other.most_blocks, row_blocks += other.row_blocks;
    longest = fmaxf(longest, other.longest);
  }

  // Returns the size of a part that should finish soonest. Smaller parts end more evenly, but leave more to join. Times
  // are counted in blocks.
  DEVICE u32 part_blocks(const Arguments& args) const {
    constexpr float JOIN_KEYS = 96.f, JOIN_KEYS_PER_ROW = 4.f;  // a part costs as much as this many more keys
    const auto over = [](float a, float b) { return a * fast_reciprocal(fmaxf(b, 0x1p-10f)); };
    const auto takers = static_cast<float>(args.takers), slots = static_cast<float>(args.slots);
    const float share = over(blocks, takers),
                join = (JOIN_KEYS + JOIN_KEYS_PER_ROW * over(row_blocks, blocks)) * (1.f / Side::BLOCK);

    // CTAs that take parts of mixed sizes end up to one part apart. The slots set a least size, since a split tile has
    // less than twice, and less than one more than, the parts that its blocks would fill.
    const float least = over(most_blocks, fmaxf(0.5f * slots, slots - tiles));
    float best = fmaxf(fast_exp2(0.5f * fast_log2(share * join)), least);
    float best_time = share + best + join * over(share, best);
    if (share + longest <= best_time) best = longest, best_time = share + longest;
    // The other choices are parts that are sure to fit a whole number of waves.
    NO_UNROLL
    for (float waves = 1.f; waves * takers <= slots; waves += 1.f) {
      const auto each = static_cast<float>(static_cast<u32>(over(waves * takers + 0.5f, tiles)));
      const float size = fminf(over(longest, each), over(most_blocks, waves * takers - tiles));
      const float time = waves * (size + (size < 0.99f * longest ? join : 0.f));
      if (time < best_time) best = size, best_time = time;
    }
    return static_cast<u32>(fminf(best, longest) * 1.0001f) + 1;
  }
};

// A Demand describes tiles of sequences that all have the lengths of `work`'s.
class Demand {
 public:
  u32 longest_tile;  // in blocks

  DEVICE Demand(const Arguments& args, Work work, u32 tiles, int first_row, int last_row) : whole(tiles) {
    work.row = first_row, shortest = Path<Side>::count(args, work);
    work.row = last_row, longest_tile = longest = max(static_cast<u32>(Path<Side>::count(args, work)), shortest);
    if (!SPLITS_KEYS || !args.slots || !tiles) return;
    // Under a causal mask the longest tile may outlast all the others together. If not, the rest are the shortest ones.
    const auto mean = 0.5f * static_cast<float>(shortest + longest);
    const bool outlasts = static_cast<float>(longest) * args.takers > 1.25f * mean * static_cast<float>(tiles);
    whole = outlasts || tiles < args.takers ? 0 : tiles / args.takers * args.takers, rest = tiles - whole;
    if (whole) longest = shortest;
    // A part's result must be small beside the keys that it reads.
    rows = min(packing_of(args).rows(work.sequence.queries(args).count), Side::TILE);
    most_parts = min(longest / ceil_div(max(3 * rows, 128), Side::BLOCK), MOST_PARTS);
  }

  DEVICE Backlog backlog() const {
    const auto tiles = static_cast<float>(rest), blocks = tiles * 0.5f * static_cast<float>(shortest + longest);
    return {tiles, blocks, tiles * static_cast<float>(longest), blocks * static_cast<float>(rows),
            rest ? static_cast<float>(longest) : 0.f};
  }

  DEVICE Cut cut(u32 most_part_blocks) const {
    const u32 parts = most_parts < 2 ? 1 : min(ceil_div(longest, most_part_blocks), most_parts);
    if (parts < 2) return {whole + rest, 0, 1, 0};
    const u32 part_blocks = ceil_div(longest, parts);
    return {whole, rest, ceil_div(longest, part_blocks), part_blocks};
  }

 private:
  u32 whole, rest = 0, shortest, longest, most_parts = 1;
  int rows = 0;
};
