// This file is decode's split-KV scheduler. It divides the work among CTAs, from lengths that only the device knows.
//
// A tile is TILE_Q rows of one KV head: its GQA group's query heads, query by query. A tile walks its keys in "rounds"
// of one block for each team of warps. All tiles' rounds are laid end to end, and each CTA takes an equal share, so a
// long tile is split among CTAs. A "rank" is 2^args.abreast_log2 CTAs, at most 8. They take the same share of as many
// adjacent KV heads, whose rows lie together in DRAM.
#pragma once

#include "../../work/work.cuh"

constexpr int ROUND = TEAMS * TILE_KV;
constexpr int MOST_PARTS = 64;  // the rough limit on a tile's pieces, since one CTA joins them all

// A Piece is one CTA's part of a tile: one split of its keys.
struct Piece {
  Work work;
  int first_key, end_key;
  u32 first_cta, ctas;  // the CTAs that share the tile, one from each rank
  bool is_last;         // whether this is the CTA's last piece
};

// An Extent measures one sequence: its visible keys, the tiles of each KV head, and the rounds of each tile.
struct Extent {
  Sequence sequence;
  int first_key, end_key;
  u32 head_tiles, rounds;

  DEVICE Extent(const Arguments& args, u32 b) {
    sequence.become(args, b);
    const auto band = Side::band(sequence.lengths(args));
    first_key = band.begin(0), end_key = band.end(band.rows - 1);
    head_tiles = band.rows > args.most_queries ? 0 : (band.rows * args.group + TILE_Q - 1) / TILE_Q;
    rounds = head_tiles ? max((end_key - first_key + ROUND - 1) / ROUND, 1) : 1;
  }

  DEVICE u32 all_rounds(const Arguments& args) const { return args.rank_heads * head_tiles * rounds; }
};

// Returns the rounds in each rank's share. Each cut through a tile costs a join, and memory bandwidth is saturated long
// before all CTAs are busy. So a share may grow by up to an eighth, to an even part of the longest tile or to a
// multiple of it.
DEVICE u32 share_of(u32 total, u32 longest, u32 ranks) {
  const u32 least = max(ceil_div(total, ranks), ceil_div(longest, MOST_PARTS));
  const u32 even = least < longest ? ceil_div(longest, longest / least) : ceil_div(least, longest) * longest;
  return even - least <= least / 8 ? even : least;
}

// A Census counts the rounds of one lane's `run` consecutive sequences. Together the warp's lanes cover the batch.
struct Census {
  u32 run, rounds = 0, longest = 1;
  Sequence last = {};

  DEVICE explicit Census(const Arguments& args) : run((args.sequences + 31) / 32) {
    NO_UNROLL
    for (u32 i = 0, b = lane_index() * run; i < run; i++, b++) {
      const Extent extent(args, min(b, args.sequences - 1));
      rounds += b < args.sequences ? extent.all_rounds(args) : 0;
      longest = max(longest, extent.rounds);
      last = extent.sequence;
    }
  }
};

// A Portion is this rank's share of the rounds, from `begin` to `end`. The search for its pieces starts at sequence
// `b`, which begins at `first_round`, no later than the share. Every warp computes the same Portion.
struct Portion {
  u32 share, begin, end;
  u32 b, first_round;

  DEVICE Portion(const Arguments& args, const Census& census) {
    const u32 lane = lane_index();
    u32 before = 0, total = census.rounds, longest = census.longest;
    UNROLL
    for (u32 lanes = 1; lanes < 32; lanes *= 2) {
      const u32 others = shuffle_bits_xor(total, lanes);
      before += lane & lanes ? others : 0, total += others;
      longest = max(longest, shuffle_bits_xor(longest, lanes));
    }
    total = uniform(total);
    share = uniform(share_of(total, longest, cta_count() >> args.abreast_log2));
    begin = min(share * (cta_index() >> args.abreast_log2), total), end = min(begin + share, total);
    const int holder = count_bits(lanes_where(before <= begin)) - 1;
    b = holder * census.run, first_round = uniform(shuffle_wide(before, holder));
  }
};

// Without args.splits, a tile goes whole to the CTA in whose share it begins.
DEVICE Piece piece_of(const Arguments& args, const Portion& portion, const Extent& extent, u32 tile, u32 first_round) {
  const u32 file = cta_index() & ((1 << args.abreast_log2) - 1);  // this CTA's place in its rank
  const int kv_head = (tile / extent.head_tiles << args.abreast_log2) + file, head = kv_head * args.group;
  const u32 end_round = first_round + extent.rounds;
  const int row = tile % extent.head_tiles * TILE_Q;
  const Work work = {{}, {}, {}, {}, 1, row, head, kv_head, extent.sequence};
  Piece piece = {work, extent.first_key, extent.end_key, 0, 1, end_round >= portion.end};
  piece.work.read_descales(args, extent.sequence.batch, kv_head);
  if (!args.splits) return piece;
  if (portion.end < end_round) piece.end_key = extent.first_key + (portion.end - first_round) * ROUND;
  if (portion.begin > first_round) piece.first_key += (portion.begin - first_round) * ROUND;
  const u32 first_rank = first_round / portion.share;
  piece.first_cta = (first_rank << args.abreast_log2) + file;
  piece.ctas = (end_round - 1) / portion.share - first_rank + 1;
  return piece;
}

// Pieces iterates over this CTA's pieces, in order.
class Pieces {
 public:
  Piece piece;  // the current piece, valid unless are_over()

  DEVICE explicit Pieces(const Arguments& args)
      : census(args), portion(args, census), b(portion.b), first_round(portion.first_round) {
    seek(args);
  }

  DEVICE bool are_over(const Arguments& args) const {
    return b >= args.sequences || max(first_round, portion.begin) >= portion.end;
  }

  DEVICE void advance(const Arguments& args) {
    if (first_round + ++tile * tile_rounds == end_round) leave_sequence();
    seek(args);
  }

  // Returns true if lengths read now would give the same pieces; call it before `advance`. The check is much quicker
  // than finding the pieces again. It passes only if each lane has counted a single sequence, and the first piece's
  // sequence agrees with what its lane read.
  DEVICE bool still_hold(const Arguments& args) const {
    const u32 own = min(static_cast<u32>(lane_index()), args.sequences - 1);
    Sequence now;
    now.become(args, own);
    const bool agrees = portion.begin == portion.end || (b == portion.b && (own != b || piece.work.sequence == now));
    return !any_lane(!(census.run == 1 && now == census.last && agrees));
  }

 private:
  Census census;
  Portion portion;
  u32 b, first_round, end_round = 0;  // the current sequence, and its range of rounds
  u32 tile = 0, tile_rounds = 0;      // the current tile in that sequence, and the rounds of each tile

  DEVICE void leave_sequence() { b++, first_round = end_round, tile = 0; }

  DEVICE void seek(const Arguments& args) {
    NO_UNROLL
    for (; !are_over(args); leave_sequence()) {
      const Extent extent(args, b);
      end_round = first_round + extent.all_rounds(args), tile_rounds = extent.rounds;
      const u32 missed = max(portion.begin, first_round) - first_round;
      tile = max(tile, (missed + (args.splits ? 0 : tile_rounds - 1)) / tile_rounds);
      if (first_round + tile * tile_rounds < min(end_round, portion.end)) {
        piece = piece_of(args, portion, extent, tile, first_round + tile * tile_rounds);
        return;
      }
    }
  }
};
