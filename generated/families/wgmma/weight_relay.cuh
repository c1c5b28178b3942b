// The hand-over of a block's weights from a Leader warpgroup to its Follower. Each thread of the Follower holds the
// same rows as one of the Leader, so the weights pass as they lie in that thread's registers.
#pragma once

#include "../../tma/pipe.cuh"

template <class Weights>
struct WeightRelay {
  static constexpr int CHUNKS = sizeof(Weights) / sizeof(Chunk);

  Chunk chunks[4][CHUNKS][32];
  Gate gates[1];

  // Every thread arrives, and not one for its warp, since each writes or reads the chunks itself.
  DEVICE void init() { gates[0].init(128, 128); }

  // The Leader writes a block's weights once the relay is free, and then sends them. Each side has a cursor of its own.
  DEVICE void write(Cursor<1>& cursor, int warp, const Weights& weights) {
    cursor.wait_free(gates), cursor.advance();
    UNROLL
    for (int i = 0; i < CHUNKS; i++) {
      const u32* const pairs = &weights.pair[4 * i];
      store_shared(&chunks[warp][i][lane_index()], Chunk{{pairs[0], pairs[1], pairs[2], pairs[3]}});
    }
  }

  DEVICE void send() { gates[0].full.arrive(); }

  // The Follower reads them once they are sent, and then releases the relay.
  DEVICE void read(Cursor<1>& cursor, int warp, Weights& weights) {
    cursor.wait_full(gates), cursor.advance();
    UNROLL
    for (int i = 0; i < CHUNKS; i++) {
      const Chunk chunk = load_shared(&chunks[warp][i][lane_index()]);
      UNROLL
      for (int j = 0; j < 4; j++) weights.pair[4 * i + j] = chunk.word[j];
    }
  }

  DEVICE void release(bool when = true) { gates[0].free.arrive(when); }
};
