// The order in which CTAs take tiles.
//
// Heads are taken in sections whose walked tensors fit L2 together. Within a section the tiles that a causal mask makes
// the longest go first: the last queries, or the first keys. The last section has enough tiles for all CTAs to end
// together.
#pragma once

#include "work.cuh"

template <class Side>
DEVICE Work work_at(const Arguments& args, u32 index) {
  if (index >= args.tiles) return {};
  // Heads are counted through the whole batch.
  const bool is_last = index >= args.last_section * args.head_tiles;
  const u32 first_head =
      is_last ? args.last_section : index / (args.section_heads * args.head_tiles) * args.section_heads;
  const u32 heads = is_last ? args.batch_heads - first_head : min(args.section_heads, args.last_section - first_head);
  const u32 place = index - first_head * args.head_tiles;
  const u32 batch_head = first_head + place % heads, head = batch_head % args.heads;
  const u32 tile = Side::OF_KEYS ? place / heads : args.head_tiles - 1 - place / heads;

  Work work;
  const bool has_rows = work.sequence.find<Side>(args, batch_head / args.heads, tile, work.row);
  work.head = Side::OF_KEYS ? head * args.group : head;
  work.kv_head = Side::OF_KEYS ? head : head / args.group;
  work.read_descales(args, work.sequence.batch, work.kv_head);
  work.blocks = has_rows ? Path<Side>::count(args, work) : Work::GAP;
  return work;
}
