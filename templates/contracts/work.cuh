// Work: the order in which CTAs take tiles.
//
// Heads are taken in sections whose walked tensors fit L2 together. Within a section the tiles that a causal mask makes
// the longest go first: the last queries, or the first keys.
#pragma once

#include "mask.cuh"

struct alignas(16) Work {
  static constexpr int GAP = -1;

  int blocks;  // to walk; 0 when there is no more work, and GAP if this index has none
  int row;     // the first one, which may be negative
  int head;    // for a tile of keys, the first of their group
  int kv_head;
  Sequence sequence;

  DEVICE bool is_gap() const { return PACKED && blocks == GAP; }
};

template <class Side>
DEVICE auto band_of(const Arguments& args, const Work& work) {
  return Side::band(work.sequence.lengths(args));
}

// The column at which block 0 begins.
template <class Side>
DEVICE int origin_of(const Arguments& args, const Work& work) {
  return band_of<Side>(args, work).origin(work.row);
}

// What some of the tile's rows see.
template <class Side>
DEVICE Blocks blocks_of(const Arguments& args, const Work& work, int first_row, int rows) {
  return band_of<Side>(args, work).template blocks<Side::BLOCK>(origin_of<Side>(args, work), first_row, rows);
}

template <class Side>
DEVICE Work work_at(const Arguments& args, u32 index) {
  if (index >= args.tiles) return {};
  const u32 section_tiles = args.section_heads * args.head_tiles;
  const u32 first_head = index / section_tiles * args.section_heads;  // counted through the whole batch
  const u32 heads = min(args.section_heads, args.batch_heads - first_head);
  const u32 place = index % section_tiles;
  const u32 batch_head = first_head + place % heads, head = batch_head % args.heads;
  const u32 tile = Side::OF_KEYS ? place / heads : args.head_tiles - 1 - place / heads;

  Work work;
  const bool has_rows = work.sequence.find<Side>(args, batch_head / args.heads, tile, work.row);
  work.blocks = has_rows ? blocks_of<Side>(args, work, work.row, Side::TILE).end : Work::GAP;
  work.head = Side::OF_KEYS ? head * args.group : head;
  work.kv_head = Side::OF_KEYS ? head : head / args.group;
  return work;
}
