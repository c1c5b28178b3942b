// O += P V on 16-bit elements, summed where O lies.
#pragma once

#include "tile.cuh"

struct ValueProduct {
  using Block = Tile<TILE_KV, V_HEAD_DIM>;
  using Load = KeyLoad<TILE_KV>;

  PackedFragment<Element, TILE_KV> weights;
  Fragment<V_HEAD_DIM> outputs;

  DEVICE static void begin_tile() {}

  // A tile's first product overwrites the outputs.
  DEVICE void issue(const Block& v, bool adds) {
    pin(outputs.value);
    pin(weights.pair);
    wgmma_fence();
    UNROLL
    for (int i = 0; i < TILE_KV / 16; i++) {
      Wgmma<Element, V_HEAD_DIM>::from_registers(outputs.value, &weights.pair[4 * i], v.rows(i), adds || i > 0);
    }
    wgmma_commit();
  }

  // Once the product is complete.
  DEVICE void collect() {
    pin(outputs.value);
    pin(weights.pair);
  }
};
