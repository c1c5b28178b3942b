// Loads a block of K or V whose keys may lie in several pages, or must not all be read. A whole warp does it: by TMA if
// they turn out to be one run, and else row by row with cp.async.
#pragma once

#include "../contracts/key_rows.cuh"
#include "../ptx/memory.cuh"
#include "tile.cuh"

struct KeyTensor {
  const TensorMap& map;
  const Strided<u16>& rows;
};

template <int ROWS>
class KeyLoad {
 public:
  static constexpr bool TAKES_A_WARP = true;

  // Each lane looks up one key in every 32.
  DEVICE KeyLoad(const Arguments& args, const Work& work, int first_key) : head(work.kv_head) {
    UNROLL
    for (int i = 0; i < RUNS; i++) slots[i] = slot_to_read(args, work, first_key + looked_up(i));
  }

  template <int COLUMNS>
  DEVICE void into(Tile<ROWS, COLUMNS>& block, Barrier& full, const KeyTensor& tensor) const {
    const Slot first = {uniform(slots[0].page), uniform(slots[0].token)};
    bool is_apart = first.page == Slot::UNREAD;
    UNROLL
    for (int i = 0; i < RUNS; i++)
      is_apart |= slots[i].page != first.page || slots[i].token != first.token + looked_up(i);
    if (!any_lane(is_apart)) {
      if (elect_lane()) block.load(full, tensor.map, first, head);
      return;
    }
    UNROLL
    for (int i = 0; i < RUNS; i++) copy_run(block, i, reinterpret_cast<u64>(row_at(tensor.rows, slots[i], head)));
    wait_copies();
    fence_shared_for_async();
    sync_warp();
    full.arrive(lane_index() == 0);
  }

 private:
  static constexpr int RUNS = (ROWS + 31) / 32;

  Slot slots[RUNS];
  int head;

  DEVICE static int looked_up(int run) { return min(32 * run + lane_index(), ROWS - 1); }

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
