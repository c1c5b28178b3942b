// A Stager is an Unpacker for FP8 KV caches, whose codes wait in shared memory instead of registers. Loads into
// registers hold lines of L1, of which too few are left to keep memory busy. A thread reads back only what it copied.
#pragma once

#include "../../narrow/unpacker.cuh"

// A Stage is the staging buffer in which one block's codes wait.
template <int CHANNELS>
using Stage = Chunk[CodeShare<Tile<TILE_KV, CHANNELS>, CHANNELS>::COUNT][COPIERS];

template <class Format, int CHANNELS, class Unpacked = Element>
class Stager : public Unpacker<Format, false, Tile<TILE_KV, CHANNELS>, CHANNELS, Unpacked> {
 public:
  DEVICE Stager(Tile<TILE_KV, CHANNELS>& buffer, Stage<CHANNELS>& stage) : Stager::Unpacker(buffer), stage(stage) {}

  template <class Rows>
  DEVICE void fetch(const Rows& rows, int first_row, bool wanted) {
    this->each_code(rows, first_row, wanted,
                    [&](int i, const u8* from, bool reads) { copy_async(own(i), from, reads); });
  }

  // Moves the codes to registers; the copies must be complete. The staging buffer is then free for the next fetch.
  DEVICE void take() {
    UNROLL
    for (int i = 0; i < Stager::Own::COUNT; i++) this->codes[i] = load_shared(own(i));
  }

 private:
  Stage<CHANNELS>& stage;

  DEVICE Chunk* own(int i) const { return &stage[i][static_cast<u32>(thread_index()) % COPIERS]; }
};
