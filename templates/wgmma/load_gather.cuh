// Loads a block of K or V whose keys may lie in several pages, or must not all be read. A whole warp does it: by TMA if
// they turn out to be one run, or a run for each strip; and else row by row with cp.async.
#pragma once

#include "../contracts/key_rows.cuh"
#include "../ptx/memory.cuh"
#include "tile.cuh"

struct KeyTensor {
  const TensorMap &blocks, &strips;
  const Strided<u16>& rows;
};

template <int ROWS>
class KeyLoad {
 public:
  static constexpr bool TAKES_A_WARP = true;

  // Each lane begins to look up one key in every 32.
  DEVICE KeyLoad(const Arguments& args, const Work& work, int first_key) : head(work.kv_head) {
    UNROLL
    for (int i = 0; i < RUNS; i++) found[i] = look_up(args, work, first_key + looked_up(i));
  }

  template <int COLUMNS>
  DEVICE void into(const Arguments& args, Tile<ROWS, COLUMNS>& block, Barrier& full, const KeyTensor& tensor) const {
    Slot slots[RUNS];
    UNROLL
    for (int i = 0; i < RUNS; i++) slots[i] = Sequence::checked(args, found[i]);
    const Slot first = slot_of_lane(slots[0], 0);
    bool block_is_apart = false, strip_is_apart = false;
    UNROLL
    for (int i = 0; i < RUNS; i++) {
      block_is_apart |= !follows(slots[i], first, looked_up(i));
      strip_is_apart |= !follows(slots[i], slot_of_lane(slots[i], lane_index() & STRIP), looked_up(i) % STRIP);
    }
    if (!any_lane(block_is_apart)) {
      if (elect_lane()) full.arrive_expecting(sizeof(block)), block.load_rows(full, tensor.blocks, 0, first, head);
    } else if (!any_lane(strip_is_apart)) {
      if (elect_lane()) full.arrive_expecting(sizeof(block));
      UNROLL
      for (int row = 0; row < ROWS; row += STRIP) {
        const Slot strip = slot_of_lane(slots[row / 32], row % 32);
        if (elect_lane()) block.load_rows(full, tensor.strips, row, strip, head);
      }
    } else {
      copy(block, full, tensor.rows, slots);
    }
  }

 private:
  static constexpr int RUNS = (ROWS + 31) / 32, STRIP = 16;

  Slot found[RUNS];
  int head;

  DEVICE static int looked_up(int run) { return 32 * run + lane_index() % (32 * run + 32 > ROWS ? STRIP : 32); }
  DEVICE static Slot slot_of_lane(const Slot& own, int lane) { return {shuffle(own.page, lane), shuffle(own.token, lane)}; }

  // Keys that are not to be read make a run too: their page lies outside the tensor, so TMA gives zeros.
  DEVICE static bool follows(const Slot& slot, const Slot& first, int distance) {
    return slot.page == first.page && (slot.page == Slot::UNREAD || slot.token == first.token + distance);
  }

  template <class Block>
  DEVICE void copy(Block& block, Barrier& full, const Strided<u16>& rows, const Slot (&slots)[RUNS]) const {
    UNROLL
    for (int i = 0; i < RUNS; i++) copy_run(block, i, reinterpret_cast<u64>(row_at(rows, slots[i], head)));
    wait_copies();
    fence_shared_for_async();
    sync_warp();
    full.arrive(lane_index() == 0);
  }

  // Eight lanes copy one row of a panel. Channels are padded with zeros to a multiple of 16.
  template <int COLUMNS>
  DEVICE static void copy_run(Tile<ROWS, COLUMNS>& block, int run, u64 lane_address) {
    const u32 chunk = static_cast<u32>(lane_index()) % 8, lane_row = static_cast<u32>(lane_index()) / 8;
    const u32 lane_offset = lane_row * 128 + (chunk ^ lane_row) * 16;
    UNROLL
    for (int row = 0; row < min(32, ROWS - 32 * run); row += 4) {
      const u64 address = shuffle_wide(lane_address, row + lane_row);
      const u16* const from = opaque(reinterpret_cast<const u16*>(address + 16 * chunk));
      UNROLL
      for (int panel = 0; panel < Tile<ROWS, COLUMNS>::PANELS; panel++) {
        const u32 channel = 64 * panel + 8 * chunk;
        char* const to = block.panel[panel] + (lane_offset ^ row % 8 * 16) + (32 * run + row) * 128;
        if (channel < (COLUMNS + 15) / 16 * 16) copy_async(to, from + 64 * panel, address && channel < COLUMNS);
      }
    }
  }
};
