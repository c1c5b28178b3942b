// Brings a block's bias with its V, by TMA, if its rows begin on multiples of 16 bytes.
#pragma once

#include "../contracts/work.cuh"
#include "tile.cuh"

struct BiasedBlock : Tile<TILE_KV, V_HEAD_DIM> {
  Tile<TILE_Q, TILE_KV> bias;

  // The barrier's second arrival, by one lane.
  DEVICE void load_bias(const Arguments& args, const Work& work, int first_key, Barrier& full) {
    if (!args.bias_is_staged) return full.arrive();
    full.arrive_expecting(sizeof(bias));
    UNROLL
    for (int i = 0; i < bias.PANELS; i++) {
      load_box(bias.panel[i], full, args.bias_blocks, first_key + 64 * i, work.row, work.head,
               work.sequence.queries(args));
    }
  }
};
