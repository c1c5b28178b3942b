// Loader by TMA: one lane asks for a whole tile, so no thread spends registers or instructions on addresses.
#pragma once

#include "../contracts/box.cuh"
#include "tile.cuh"

struct Source {
  const TensorMap& map;
  Span span;
  int head;
};

template <class Buffer, int CHANNELS>
class Loader {
 public:
  DEVICE Loader(Buffer& buffer, Barrier& full) : buffer(buffer), full(full) {
    if (thread_index() == 0) full.init(1);
  }

  DEVICE void fetch(const Source& source, int first_token, bool wanted = true) {
    constexpr int PANELS = (CHANNELS + 63) / 64;
    if (!wanted || uniform(thread_index()) != 0 || !elect_lane()) return;
    full.arrive_expecting(PANELS * sizeof(buffer.panel[0]));
    UNROLL
    for (int i = 0; i < PANELS; i++)
      load_box(buffer.panel[i], full, source.map, 64 * i, first_token, source.head, source.span);
  }

  DEVICE void finish() {
    full.wait(lap);
    lap ^= 1;
  }

  DEVICE static void prepare_reuse() { fence_shared_for_async(); }

 private:
  Buffer& buffer;
  Barrier& full;
  u32 lap = 0;
};
