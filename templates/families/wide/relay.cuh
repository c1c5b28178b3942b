// The hand-over of a block's weights from the Leader to the Follower. Each thread of the Follower holds the same rows
// as one of the Leader, so the weights pass as they lie in that thread's registers.
#pragma once

#include "../../forward/softmax_rows.cuh"
#include "../../tma/pipe.cuh"

using Weights = PackedFragment<Element, TILE_KV>;

// The factors by which a thread's two rows of O must be rescaled. The softmax takes this for an accumulator.
struct Gains {
  static constexpr int COUNT = 2;

  float value[COUNT] = {1.f, 1.f};

  DEVICE static constexpr int row_of(int i) { return i; }
};

struct Relay {
  static constexpr int CHUNKS = sizeof(Weights) / sizeof(Chunk);

  Chunk chunks[4][CHUNKS][32];
  struct {
    Gains gains;
    float final_gains[2];
    bool empty[2];
  } quads[4][8];  // for each four lanes, which share their rows

  Gate gates[1];  // every thread of a warpgroup arrives, since each writes or reads the relay itself

  DEVICE void write(int warp, const Weights& weights, const Gains& gains) {
    UNROLL
    for (int i = 0; i < CHUNKS; i++) {
      const u32* const pairs = &weights.pair[4 * i];
      store_shared(&chunks[warp][i][lane_index()], Chunk{{pairs[0], pairs[1], pairs[2], pairs[3]}});
    }
    if (lane_index() % 4 == 0) quads[warp][lane_index() / 4].gains = gains;
  }

  DEVICE void read(int warp, Weights& weights, Gains& gains) const {
    UNROLL
    for (int i = 0; i < CHUNKS; i++) {
      const Chunk chunk = load_shared(&chunks[warp][i][lane_index()]);
      UNROLL
      for (int j = 0; j < 4; j++) weights.pair[4 * i + j] = chunk.word[j];
    }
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
