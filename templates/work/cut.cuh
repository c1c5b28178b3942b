// Split-KV for the forward: decides which tiles to split, and into how many parts. The cuts follow from the lengths
// alone, never from timing, so results repeat bit for bit.
//
// A "wave" is one tile for each of args.takers CTAs. Tiles that fill whole waves are left whole. The rest would leave
// CTAs idle, so they share a budget of pieces in proportion to their keys. Each part of a split tile takes one slot of
// the workspace, which has room for the whole budget however long the sequences are. forward/join.cuh joins the parts.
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

// Counts of blocks over the tiles that might be split: their sum, and those of the shortest and the longest.
struct Backlog {
  float blocks = 0.f, shortest = 0x1p31f, longest = 0.f;

  DEVICE void add(const Backlog& other) {
    blocks += other.blocks, shortest = fminf(shortest, other.shortest), longest = fmaxf(longest, other.longest);
  }

  // Returns how many parts a tile gets for each of its blocks. More waves of smaller pieces end more evenly, but leave
  // more to join. So tiles of about one length get the fewest waves that they nearly fill.
  DEVICE float parts_per_block(const Arguments& args) const {
    constexpr float PIECE_KEYS = 1024.f, WELL_FILLED = 0.85f;
    const auto takers = static_cast<float>(args.takers), slots = static_cast<float>(args.slots);
    const float inverse = fast_reciprocal(fmaxf(blocks, 1.f)), most = fminf(blocks * (Side::BLOCK / PIECE_KEYS), slots);
    float budget = fmaxf(most, 1.5f * takers);
    if (shortest >= WELL_FILLED * longest) {
      NO_UNROLL
      for (budget = takers; budget + takers <= most; budget += takers) {
        const float parts = (budget + 0.5f) * inverse * longest;
        if (static_cast<float>(static_cast<u32>(parts)) >= WELL_FILLED * parts) break;
      }
    }
    return (fminf(budget, slots) + 0.5f) * inverse;  // the half keeps an exact fit from being rounded down
  }
};

// A Demand describes tiles of sequences that all have the lengths of `work`'s.
class Demand {
 public:
  u32 most_blocks;  // of the longest tile

  DEVICE Demand(const Arguments& args, Work work, u32 tiles, int first_row, int last_row) : whole(tiles) {
    work.row = first_row, shortest = Path<Side>::count(args, work);
    work.row = last_row, most_blocks = longest = max(static_cast<u32>(Path<Side>::count(args, work)), shortest);
    if (!SPLITS_KEYS || !args.slots || !tiles) return;
    // Under a causal mask the longest tile may outlast all the others together. If not, the rest are the shortest ones.
    const auto mean = 0.5f * static_cast<float>(shortest + longest);
    const bool outlasts = static_cast<float>(longest) * args.takers > 1.25f * mean * static_cast<float>(tiles);
    whole = outlasts || tiles < args.takers ? 0 : tiles / args.takers * args.takers, rest = tiles - whole;
    if (whole) longest = shortest;
    // A part's result must be small beside the keys that it reads.
    const int rows = min(packing_of(args).rows(work.sequence.queries(args).count), Side::TILE);
    most_parts = min(longest / ceil_div(max(3 * rows, 128), Side::BLOCK), MOST_PARTS);
  }

  DEVICE Backlog backlog() const {
    const auto blocks = static_cast<float>(longest);
    return rest ? Backlog{static_cast<float>(rest) * blocks, static_cast<float>(shortest), blocks} : Backlog{};
  }

  DEVICE Cut cut(float parts_per_block) const {
    const u32 parts = min(static_cast<u32>(parts_per_block * static_cast<float>(longest)), most_parts);
    if (parts < 2) return {whole + rest, 0, 1, 0};
    const u32 part_blocks = ceil_div(longest, parts);
    return {whole, rest, ceil_div(longest, part_blocks), part_blocks};
  }

 private:
  u32 whole, rest = 0, shortest, longest, most_parts = 1;
};
