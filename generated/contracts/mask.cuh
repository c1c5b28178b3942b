// Mask: which blocks of TILE_KV keys a run of queries walks, and which of their scores are hidden.
// Follows one of the mask_*.cuh files, whose keys_seen(query) never falls as the query rises.
#pragma once

#include "fragment.cuh"

// Blocks [0, full) are wholly visible; blocks [full, end) need hide_scores.
struct Blocks {
  int full, end;
};

// Queries that see no key, or lie outside the sequence, still walk one block, so no schedule has an empty case.
DEVICE Blocks blocks_seen(const Arguments& args, int first_query, int queries) {
  const int end_query = min(first_query + queries, args.q_len);
  const bool inside = end_query > max(first_query, 0);
  const u32 least = keys_seen(args, first_query);
  const u32 most = inside ? keys_seen(args, end_query - 1) : 0;
  return {static_cast<int>(min(least, most) / TILE_KV), static_cast<int>(max((most + TILE_KV - 1) / TILE_KV, 1u))};
}

// Selects rather than adds -inf, so that a NaN in a hidden key stays hidden.
template <class Scores>
DEVICE void hide_scores(const Arguments& args, Scores& scores, int first_query, int block) {
  int columns[Scores::ROWS];
  UNROLL
  for (int r = 0; r < Scores::ROWS; r++) {
    columns[r] = keys_seen(args, first_query + Scores::row(r)) - block * TILE_KV - Scores::first_column();
  }
  UNROLL
  for (int i = 0; i < Scores::COUNT; i++) {
    if (Scores::column_of(i) >= columns[Scores::row_of(i)]) scores.value[i] = float_from_bits(0xff800000);
  }
}
