// Unpacks an FP8 cache with wide heads to 16 bits, a slice of a block's channels at a time. The codes wait in
// registers, since such heads leave no shared memory to stage them in.
//
// COPIERS threads share a block. Four of them take a key, and each takes 16 channels of every panel of 64.
#pragma once

#include "../work/key_rows.cuh"
#include "formats.cuh"

DEVICE int own_channel() { return static_cast<u32>(thread_index()) % 4 * 16; }

// OwnKeys holds the slots of this thread's keys of one block.
struct OwnKeys {
  static constexpr int AT_ONCE = COPIERS / 4, COUNT = (TILE_KV + AT_ONCE - 1) / AT_ONCE;

  Slot slots[COUNT];

  DEVICE static int row(int i) { return static_cast<u32>(thread_index()) % COPIERS / 4 + i * AT_ONCE; }
  DEVICE static bool has(int i) { return (i + 1) * AT_ONCE <= TILE_KV || row(i) < TILE_KV; }

  // Starts the lookups, which `check` then waits for.
  DEVICE OwnKeys(const Arguments& args, const Work& work, int first_key, bool wanted) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      slots[i] = look_up(args, work, first_key + row(i), wanted && has(i) && may_read(args, work, first_key + row(i)));
    }
  }

  DEVICE void check(const Arguments& args) {
    UNROLL
    for (Slot& slot : slots) slot = KeyStore::checked(args, slot);
  }

  // Prefetches the keys' codes in one tensor into L2.
  template <int CHANNELS>
  DEVICE void prefetch(const Strided<u16>& tensor, int head) const {
    UNROLL
    for (const Slot& slot : slots) {
      const u16* const codes = row_at(tensor, slot, head);
      UNROLL
      for (int first = 0; first < CHANNELS + 127; first += 512) {  // a row need not begin on a line of 128 bytes
        if (codes) prefetch_to_l2(codes + min(first + 8 * own_channel(), CHANNELS - 2) / 2);
      }
    }
  }
};

// SliceCodes holds this thread's share of CHANNELS channels, which begin at FIRST in a key. `Scaling` is Unscaled, or
// narrow/scaled_rows.cuh's RowScaling.
template <int FIRST, int CHANNELS, template <int, int> class Scaling>
class SliceCodes {
 public:
  // The slice begins at `channel` of the tensor. Keys that must not be read become zeros.
  DEVICE void fetch(const Arguments& args, const OwnKeys& keys, int head, const Strided<u16>& tensor, int channel) {
    UNROLL
    for (int i = 0; i < OwnKeys::COUNT; i++) {
      const Slot slot = keys.slots[i];
      const u16* const row = opaque(tensor.row(slot.page, slot.token, head) + (channel + own_channel()) / 2);
      scalings[i].fetch(args, slot, head);
      UNROLL
      for (int panel = 0; panel < PANELS; panel++) {
        const void* const from = scalings[i].source(args, slot, head, panel, row + 32 * panel);
        codes[i][panel] =
            load_global_if(static_cast<const Chunk*>(from), slot.page != Slot::UNREAD && lies_inside(panel));
      }
    }
  }

  // `block` is a Tile of the slice's channels.
  template <class Block>
  DEVICE void store(const Arguments& args, Block& block) const {
    UNROLL
    for (int i = 0; i < OwnKeys::COUNT; i++) {
      const u32 place = OwnKeys::row(i) * 128 + (own_channel() / 8 ^ swizzle(OwnKeys::row(i))) * 16;
      UNROLL
      for (int half = 0; half < 2 * PANELS; half++) {
        const Chunk elements = scalings[i].unpack(args, half / 2, codes[i][half / 2], half % 2);
        if (OwnKeys::has(i) && lies_inside(half / 2))
          store_shared(&block.panel[half / 2][place ^ half % 2 * 16], elements);
      }
    }
  }

 private:
  static constexpr int PANELS = (CHANNELS + 63) / 64;

  Chunk codes[OwnKeys::COUNT][PANELS];
  Scaling<FIRST, PANELS> scalings[OwnKeys::COUNT];

  DEVICE static bool lies_inside(int panel) {
    return 64 * panel + 64 <= CHANNELS || 64 * panel + own_channel() < CHANNELS;
  }
};

// The Scaling of plain FP8, whose codes are their values.
template <int FIRST, int PANELS>
struct Unscaled {
  // Starts the loads of whatever a key needs beside its codes.
  DEVICE static void fetch(const Arguments& /*args*/, const Slot& /*slot*/, int /*head*/) {}

  // Returns where this thread's 16 bytes of a panel are read from.
  DEVICE static const void* source(const Arguments& /*args*/, const Slot& /*slot*/, int /*head*/, int /*panel*/,
                                   const void* codes) {
    return codes;
  }

  // Returns the first or the second eight of this thread's 16 elements of a panel.
  DEVICE static Chunk unpack(const Arguments& /*args*/, int /*panel*/, const Chunk& codes, int half) {
    Chunk elements;
    UNROLL
    for (int j = 0; j < 4; j++) elements.word[j] = unpack_pair<KeyFormat, Element>(codes.word[2 * half + j / 2], j % 2);
    return elements;
  }
};
