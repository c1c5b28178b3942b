// Block-sparse attention. The caller's "layout" says which blocks of queries x keys are kept. The first launches of a
// run turn it into lists in the workspace (make_lists.cuh), so it may change at every step with no work on the host.
//
// The lists count in "units" of QUERY_UNIT queries by KEY_UNIT keys. A layout's block is made of whole units, and a
// unit of whole tiles and blocks of the kernel. Each row of units has a list of the kept ones that lie within the
// mask's band, in rising order. In the backward each column has one too, with an entry for each query head ("member")
// of the KV head that keeps the unit. A forward that quantises has only the counts of those.
#pragma once

#include "../../core/span.cuh"

// The rows' lists are [batch, head of the layout, row], and the columns' follow as [batch, column head, column].
struct alignas(16) List {
  u32 first;  // its place among the entries
  int count;
  int first_full, end_full;  // the band hides nothing in this range of its entries
};

// An entry of a row is its unit's first key. One of a column has its unit's row, and above that its member.
constexpr u32 UNIT_BITS = 20;

// A tile whose list is empty still walks one unit, with all of its keys hidden and unread. This entry is for that.
constexpr u32 BLANK_ENTRY = 0;

constexpr int NO_END = 0x7fffffff;

// What a Work knows of its tile's list.
struct Skips {
  u32 first_entry = BLANK_ENTRY;
  int first_full = 0, end_full = 0;  // in blocks
  int key_limit = NO_END;            // the keys from this one on are hidden from the whole tile
};

DEVICE const List& row_list(const Arguments& args, u32 batch, u32 head, u32 query) {
  const u32 plane = batch * args.list_heads + head / args.plane_heads;
  return reinterpret_cast<const List*>(args.lists)[plane * args.query_units + query / QUERY_UNIT];
}

DEVICE const List& column_list(const Arguments& args, u32 batch, u32 kv_head, u32 key) {
  const u32 plane = batch * args.column_heads + kv_head / args.column_kv_heads;
  return reinterpret_cast<const List*>(args.lists)[args.row_lists + plane * args.key_units + key / KEY_UNIT];
}

// Returns the key at which a key's block of the layout truly ends. The rest of a "short" block may hold anything.
template <class AnyArguments>
DEVICE int block_end(const AnyArguments& args, int batch, u32 key) {
  if (!args.block_lengths) return NO_END;
  const u32 block = min(quotient(key, args.block_reciprocal), args.last_block);
  const int length = args.block_lengths[batch * args.block_lengths_pitch + block];
  return static_cast<int>(block * args.block_keys) + clamp(length, 0, static_cast<int>(args.block_keys));
}
