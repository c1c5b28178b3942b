// This file is split-KV's reduction. It joins a tile's partial results, always in the order of their keys: first those
// of a CTA's teams, and then those of the CTAs that share the tile. The last of these CTAs to finish does the second.
#pragma once

#include "../../core/state.cuh"
#include "pieces.cuh"

// A Quad is the partial result for four adjacent channels of one row.
using Quad = State<4>;

// A Partial is a tile's result over some of its keys. `mean` is the normalised O; `reference` and `total` give the LSE.
struct alignas(16) Partial {
  float mean[TILE_Q][V_HEAD_DIM + 4];  // the padding spreads a fragment's rows over the banks
  float reference[TILE_Q], total[TILE_Q];

  DEVICE Quad get(int row, int channel) const {
    const Chunk chunk = *reinterpret_cast<const Chunk*>(&mean[row][channel]);
    Quad quad = {reference[row], total[row]};
    UNROLL
    for (int c = 0; c < 4; c++) quad.mean[c] = float_from_bits(chunk.word[c]);
    return quad;
  }

  DEVICE void set(int row, int channel, const Quad& quad) {
    UNROLL
    for (int c = 0; c < 4; c += 2) store_global(&mean[row][channel + c], quad.mean[c], quad.mean[c + 1]);
    if (channel == 0) reference[row] = quad.reference, total[row] = quad.total;
  }
};

// Joins `count` Partials, and calls store(row, channel, quad) for all of the tile's rows that have a query. The loads
// of BATCH parts are in flight together.
template <int BATCH, class Parts, class Store>
DEVICE void join_parts(const Arguments& args, const Work& work, int count, Parts part, Store store) {
  constexpr u32 QUADS = V_HEAD_DIM / 4;
  const u32 rows = min(work.sequence.queries(args).count * args.group - work.row, u32{TILE_Q});
  NO_UNROLL
  for (u32 item = thread_index(); item < rows * QUADS; item += THREADS) {
    const int row = item / QUADS, channel = item % QUADS * 4;
    Quad joined;
    NO_UNROLL
    for (int first = 0; first < count; first += BATCH) {
      Quad quads[BATCH];
      UNROLL
      for (int i = 0; i < BATCH; i++) {
        quads[i] = part(min(first + i, count - 1)).get(row, channel);
        quads[i].total = first + i < count ? quads[i].total : 0.f;
      }
      joined.join(quads, score_unit(work.scale(args)));
    }
    store(row, channel, joined);
  }
}

// A CTA has two Partials in the workspace: one for a tile that began before its share of the rounds, and one for a tile
// that goes on after it.
DEVICE Partial& partial_of(const Arguments& args, const Piece& piece, u32 cta) {
  return reinterpret_cast<Partial*>(args.partials)[2 * cta + (cta == piece.first_cta)];
}

// Joins the teams' results, and stores O and the LSE once the tile is complete. `is_last` is a word of shared memory,
// which tells all threads whether this CTA was the last to finish the tile.
template <class Parts>
DEVICE void finish_piece(const Arguments& args, const Piece& piece, Parts of_team, u32& is_last) {
  const auto store = [&](int row, int channel, const Quad& quad) {
    const Work& work = piece.work;
    store_state<Sink>(args, work.sequence.queries(args), work.head, work.row + row, channel, quad,
                      score_unit(work.scale(args)), work.v_descale());
  };
  if (piece.ctas == 1) return join_parts<TEAMS>(args, piece.work, TEAMS, of_team, store);

  Partial& own = partial_of(args, piece, cta_index());
  join_parts<TEAMS>(args, piece.work, TEAMS, of_team,
                    [&](int row, int channel, const Quad& quad) { own.set(row, channel, quad); });
  sync_cta();  // the CTA's partial result is written
  if (thread_index() == 0) is_last = count_fenced(&args.counters[piece.first_cta], piece.ctas - 1) == piece.ctas - 1;
  sync_cta();
  const auto of_cta = [&](int i) -> const Partial& {
    return partial_of(args, piece, piece.first_cta + (i << args.abreast_log2));
  };
  if (is_last) join_parts<8>(args, piece.work, piece.ctas, of_cta, store);
}
