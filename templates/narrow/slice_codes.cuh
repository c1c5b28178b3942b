// Unpacks an FP8 cache with wide heads to 16 bits, a slice of a block's channels at a time. The codes wait in
// registers, since such heads leave no shared memory to stage them in.
//
// COPIERS threads share OWN_KEYS keys of a block. Four of them take a key, and each takes 16 channels of every panel
// of 64.
#pragma once

#include "../work/key_rows.cuh"
#include "formats.cuh"

DEVICE int own_channel() { return static_cast<u32>(thread_index()) % 4 * 16; }

// Returns the address of a key's row, with no branch. For a key that must not be read, the address must not be used.
template <class Item>
DEVICE const Item* row_of(const Strided<Item>& tensor, const Slot& slot, int head) {
  constexpr i64 BYTES = sizeof(Item);
  const u64 offset = static_cast<u32>(slot.page) * (BYTES * tensor.batch_stride) +
                     static_cast<u32>(slot.token) * (BYTES * tensor.token_stride);
  return reinterpret_cast<const Item*>(reinterpret_cast<u64>(tensor.row(0, 0, head)) + offset);
}

// OwnKeys holds the slots of this thread's keys of one block.
struct OwnKeys {
  static constexpr int AT_ONCE = COPIERS / 4, COUNT = (OWN_KEYS + AT_ONCE - 1) / AT_ONCE;

  Slot slots[COUNT];

  DEVICE static int first_row() { return cta_index() % (TILE_KV / OWN_KEYS) * OWN_KEYS; }
  DEVICE static int row(int i) { return first_row() + static_cast<u32>(thread_index()) % COPIERS / 4 + i * AT_ONCE; }
  DEVICE static bool has(int i) { return (i + 1) * AT_ONCE <= TILE_KV || row(i) < TILE_KV; }

  // Starts the lookups, which `check` then waits for.
  DEVICE OwnKeys(const Arguments& args, const Work& work, int first_key, bool wanted) {
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      slots[i] = look_up(args, work, first_key + row(i), wanted && has(i) && may_read(args, work, first_key + row(i)));
    }
  }

  DEVICE void check(const Arguments& args) {
    bool is_bad = false;
    UNROLL
    for (Slot& slot : slots) slot = KeyStore::checked(args, slot, is_bad);
    KeyStore::report_page(args, is_bad);
  }
};

// SliceCodes holds this thread's share of CHANNELS channels, which begin at FIRST in a key. `Scaling` is Unscaled, or
// narrow/scaled_rows.cuh's RowScaling. Each method takes the i-th of OwnKeys.
template <int FIRST, int CHANNELS, template <int, int> class Scaling>
class SliceCodes {
 public:
  // The slice begins at `channel` of the tensor. A key that must not be read becomes zeros.
  DEVICE void fetch(const Arguments& args, int i, const Slot& slot, int head, const Strided<u16>& tensor, int channel) {
    const u16* const row = row_of(tensor, slot, head) + (channel + own_channel()) / 2;
    scalings[i].fetch(args, slot, head);
    UNROLL
    for (int panel = 0; panel < PANELS; panel++) {
      const void* const from = scalings[i].source(args, slot, head, panel, row + 32 * panel);
      codes[i][panel] =
          load_global_if(static_cast<const Chunk*>(from), slot.page != Slot::UNREAD && lies_inside(panel));
    }
  }

  // `block` is a Tile of the slice's channels.
  template <class Block>
  DEVICE void store(const Arguments& args, int i, Block& block) const {
    const u32 place = OwnKeys::row(i) * 128 + (own_channel() / 8 ^ swizzle(OwnKeys::row(i))) * 16;
    UNROLL
    for (int panel = 0; panel < PANELS; panel++) {
      Chunk elements[2];
      scalings[i].unpack(args, panel, codes[i][panel], elements);
      UNROLL
      for (int half = 0; half < 2; half++) {
        if (OwnKeys::has(i) && lies_inside(panel)) store_shared(&block.panel[panel][place ^ half * 16], elements[half]);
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

  // Gives this thread's 16 elements of a panel.
  DEVICE static void unpack(const Arguments& /*args*/, int /*panel*/, const Chunk& codes, Chunk (&elements)[2]) {
    UNROLL
    for (int j = 0; j < 8; j++) elements[j / 4].word[j % 4] = unpack_pair<KeyFormat, Element>(codes.word[j / 2], j % 2);
  }
};
