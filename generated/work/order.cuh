// The tile scheduler's order: maps a linear index to a tile.
//
// Heads are taken in sections whose walked tensors (K and V, in the forward) fit L2 together. Within a section the
// tiles that a causal mask makes the longest go first: the last queries, or the first keys. The last section has enough
// tiles for all CTAs to finish together. Query heads that are packed into one tile count as one head.
#pragma once

#include "work.cuh"

// The range of heads in the section that holds tile `index`. Heads are numbered through the whole batch.
struct Section {
  u32 first, count;

  DEVICE Section(const Arguments& args, u32 index) {
    const bool is_last = index >= args.last_section * args.head_tiles;
    first = is_last ? args.last_section : index / (args.section_heads * args.head_tiles) * args.section_heads;
    count = is_last ? args.batch_heads - first : min(args.section_heads, args.last_section - first);
  }
};

// Returns a tile with all the blocks of its band. The caller passes it to Path::skip_hidden.
template <class Side>
DEVICE Work work_at(const Arguments& args, u32 index) {
  if (index >= args.tiles) return {};
  const Section section(args, index);
  // A tile of keys walks every query head of its GQA group, which overflows L2. So each head supplies a run of
  // consecutive tiles, which share what they read.
  const u32 longest_run = Side::OF_KEYS ? args.tile_run : 1, place = index - section.first * args.head_tiles;
  const u32 first_rank = place / (longest_run * section.count) * longest_run, rest = place - first_rank * section.count;
  const u32 run = Side::OF_KEYS ? min(longest_run, args.head_tiles - first_rank) : 1, rank = first_rank + rest % run;
  const u32 tile = Side::OF_KEYS ? rank : args.head_tiles - 1 - rank, batch_head = section.first + rest / run;
  // Batch entries that share a bias are adjacent for each head, so that they find the bias in L2.
  const u32 sharers = bias_sharers(args), head = batch_head / sharers % args.heads;
  const u32 batch_entry = batch_head / sharers / args.heads * sharers + batch_head % sharers;

  Work work;
  const bool has_rows = work.sequence.find<Side>(args, batch_entry, tile, work.row);
  work.head = head * (Side::OF_KEYS ? args.group : packing_of(args).heads);
  work.kv_head = Side::OF_KEYS ? head : work.head / args.group;
  work.read_descales(args, work.sequence.batch, work.kv_head);
  if (!Side::OF_KEYS) work.find_cells(args, work.sequence.batch, work.head, work.row);
  work.blocks = has_rows ? Path<Side>::count(args, work) : Work::GAP;
  return work;
}
