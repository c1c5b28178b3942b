// What the Leader relays to the Follower: each block's weights, with the factors that rescale O, and a tile's results.
#pragma once

#include "../../forward/softmax_rows.cuh"
#include "../wgmma/weight_relay.cuh"

using Weights = PackedFragment<Element, TILE_KV>;

// The factors by which a thread's two rows of O must be rescaled. The softmax takes this for an accumulator.
struct Gains {
  static constexpr int COUNT = 2;

  float value[COUNT] = {1.f, 1.f};

  DEVICE static constexpr int row_of(int i) { return i; }
};

struct Relay : WeightRelay<Weights> {
  struct {
    Gains gains;
    float final_gains[2];
    bool empty[2];
  } quads[4][8];  // for each four lanes, which share their rows

  DEVICE void write(Cursor<1>& cursor, int warp, const Weights& weights, const Gains& gains) {
    WeightRelay::write(cursor, warp, weights);
    if (lane_index() % 4 == 0) quads[warp][lane_index() / 4].gains = gains;
  }

  DEVICE void read(Cursor<1>& cursor, int warp, Weights& weights, Gains& gains) {
    WeightRelay::read(cursor, warp, weights);
    gains = quads[warp][lane_index() / 4].gains;
  }

  // A tile's last block also brings what turns the accumulators into O.
  DEVICE void write_result(int warp, const RowResults<2>& result) {
    auto& quad = quads[warp][lane_index() / 4];
    UNROLL
    for (int r = 0; r < 2 && lane_index() % 4 == 0; r++)
      quad.final_gains[r] = result.gain[r], quad.empty[r] = result.empty[r];
  }

  DEVICE void read_result(int warp, RowResults<2>& result) const {
    const auto& quad = quads[warp][lane_index() / 4];
    UNROLL
    for (int r = 0; r < 2; r++) result.gain[r] = quad.final_gains[r], result.empty[r] = quad.empty[r];
  }
};
