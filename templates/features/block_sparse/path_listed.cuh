// The Path (see work/work.cuh) under a block-sparse layout: the blocks of the units in the tile's list (lists.cuh).
#pragma once

#include "../../work/work.cuh"
#include "lists.cuh"

template <class Side>
class Path {
  static constexpr u32 OWN_UNIT = Side::OF_KEYS ? KEY_UNIT : QUERY_UNIT, UNIT = Side::OF_KEYS ? QUERY_UNIT : KEY_UNIT;
  static constexpr int UNIT_BLOCKS = UNIT / Side::BLOCK;
  static_assert(OWN_UNIT % Side::TILE == 0 && UNIT % Side::BLOCK == 0, "tiles and blocks must lie within one unit");

 public:
  Path() = default;
  DEVICE Path(const Arguments& args, const Work& work)
      : entries(args.entries), first(work.first_entry), last_block(work.blocks - 1) {}

  DEVICE int column(u32 block) const {
    const u32 start = Side::OF_KEYS ? entry(block) % (1 << UNIT_BITS) * UNIT : entry(block);
    return static_cast<int>(start + block % UNIT_BLOCKS * Side::BLOCK);
  }

  // Returns the query head, within its GQA group, that a tile of keys meets in this block.
  DEVICE int member(u32 block) const { return static_cast<int>(entry(block) >> UNIT_BITS); }

  DEVICE static Blocks blocks(const Arguments& /*args*/, const Work& work, int /*first_row*/, int /*rows*/) {
    return {0, work.first_full, work.end_full, work.blocks};
  }

  // This only says that the tile exists. skip_hidden finds its count.
  DEVICE static int count(const Arguments& /*args*/, const Work& /*work*/) { return 1; }

  template <int LANES>
  DEVICE static void skip_hidden(const Arguments& args, Work& work) {
    if (work.blocks <= 0) return;
    const u32 batch = work.sequence.batch;
    const List list =
        Side::OF_KEYS ? column_list(args, batch, work.kv_head, work.row) : row_list(args, batch, work.head, work.row);
    work.first_entry = list.count ? list.first : BLANK_ENTRY;
    work.first_full = list.first_full * UNIT_BLOCKS, work.end_full = list.end_full * UNIT_BLOCKS;
    work.key_limit = !list.count ? 0 : Side::OF_KEYS ? block_end(args, work.sequence.batch, work.row) : NO_END;
    work.blocks = max(list.count * UNIT_BLOCKS, 1);
    if (Side::OF_KEYS || UNIT_BLOCKS == 1) return;

    // The last unit may reach past the diagonal, or past the last key.
    const int last = Path(args, work).column(work.blocks - 1);
    const int beyond = last - band_of<Side>(args, work).end(work.row + Side::TILE - 1);
    if (beyond >= 0) work.blocks = max(work.blocks - min(beyond / Side::BLOCK + 1, UNIT_BLOCKS - 1), 1);
  }

 private:
  const u32* entries = nullptr;
  u32 first = 0, last_block = 0;

  // Loaders look one block past the last.
  DEVICE u32 entry(u32 block) const { return entries[first + min(block, last_block) / UNIT_BLOCKS]; }
};
