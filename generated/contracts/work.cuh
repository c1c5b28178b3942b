// Work: the order in which CTAs take tiles of TILE_Q queries.
//
// Heads are taken in sections whose keys and values fit L2 together; within a section the last queries, which
// see the most keys, go first. Tiles end level with the sequence, as far as args.q_lead allows, so that the
// tile that is only partly filled is the cheapest one.
#pragma once

#include "mask.cuh"

struct alignas(16) Work {
  int blocks;  // of keys; 0 when there is no more work
  int query;   // the first one, which may be negative
  int head, kv_head, batch;
};

DEVICE Work work_at(const Arguments& args, u32 index) {
  if (index >= args.tiles) return {};
  const u32 section_tiles = args.section_heads * args.q_tiles;
  const u32 first_head = index / section_tiles * args.section_heads;  // counted through the whole batch
  const u32 heads = min(args.section_heads, args.batch_heads - first_head);
  const u32 place = index % section_tiles;
  const u32 batch_head = first_head + place % heads;

  Work work;
  work.query = static_cast<int>(args.q_tiles - 1 - place / heads) * TILE_Q - args.q_lead;
  work.blocks = blocks_seen(args, work.query, TILE_Q).end;
  work.batch = batch_head / args.heads;
  work.head = batch_head % args.heads;
  work.kv_head = work.head / args.group;
  return work;
}
