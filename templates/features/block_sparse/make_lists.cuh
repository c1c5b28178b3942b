// The launches that turn the caller's layout into lists (lists.cuh). A warp makes one list, and takes 32 units at a
// time. Nothing is atomic, so the lists, and with them the order of every sum, repeat from run to run.
#pragma once

#include "../../core/stream.cuh"
#include "../../work/mask.cuh"
#include "lists.cuh"

constexpr int LISTING_WARPS = 8;

// list_rows leaves its bits for list_columns, as [batch, head of the layout, 32 units of a row, row].
struct alignas(8) Marks {
  u32 kept;
  u32 before;  // the row's kept units that come before these
};

DEVICE Marks& marks_at(const ListArguments& args, u32 plane, u32 row, u32 column) {
  const u64 word = u64{plane} * ceil_div(args.key_units, 32) + column / 32;
  return reinterpret_cast<Marks*>(args.marks)[word * args.query_units + row];
}

class ListWriter {
 public:
  // `band` has the units that the list's own rows see. Without `has_entries`, the units are only counted.
  DEVICE ListWriter(const ListArguments& args, u32 first, const Blocks& band, bool has_entries)
      : args(args), band(band), has_entries(has_entries), list{first, 0, 0, 0} {}

  // Appends the units of the lanes that keep theirs.
  DEVICE Marks add(bool keeps, int unit, u32 entry) {
    const Marks marks = {lanes_where(keeps), static_cast<u32>(list.count)};
    const u32 place = list.first + marks.before + count_bits(marks.kept & low_bits(lane_index()));
    if (keeps && has_entries) args.entries[place] = entry;
    list.count += count_bits(marks.kept);
    list.first_full += count_bits(lanes_where(keeps && unit < band.first_full));
    list.end_full += count_bits(lanes_where(keeps && unit < band.end_full));
    return marks;
  }

  DEVICE void finish(u32 index) const {
    if (lane_index() == 0) reinterpret_cast<List*>(args.lists)[index] = list;
  }

 private:
  const ListArguments& args;
  const Blocks band;
  const bool has_entries;
  List list;
};

// A warp reads the flags of this many units before it uses any, so that their loads overlap.
constexpr u32 STRIDE_UNITS = 256;

// Returns a flag for each block of a row of the layout from `first` on, for STRIDE_UNITS at least. Where the caller
// gave a list, the warp scatters it to flags in shared memory, so its blocks may come in any order and more than once.
DEVICE const u8* flags_from(const ListArguments& args, u32 batch, u32 head, u32 row, u32 first) {
  if (!args.list_length) return args.flags.row(batch, row, head) + first;
  u8* const flags = shared_memory<u8[LISTING_WARPS][STRIDE_UNITS]>()[thread_index() / 32];
  const int* const numbers = args.numbers.row(batch, row, head);
  const int count = args.counts.data ? min(*args.counts.row(batch, row, head), args.list_length) : args.list_length;
  sync_warp();
  UNROLL
  for (u32 i = 0; i < STRIDE_UNITS; i += 32) flags[i + lane_index()] = 0;
  sync_warp();
  UNROLL_BY(4)
  for (int i = lane_index(); i < count; i += 32) {
    const u32 place = static_cast<u32>(numbers[i]) - first;
    if (place < STRIDE_UNITS) flags[place] = 1;
  }
  sync_warp();
  return flags;
}

DEVICE void list_row(const ListArguments& args, u32 index) {
  constexpr int WORDS = STRIDE_UNITS / 32;
  const u32 row = index % args.query_units, plane = index / args.query_units, batch = plane / args.list_heads;
  const Mask mask = {args.q_len, args.kv_len, args.lower, args.upper};
  const Blocks band = mask.blocks<KEY_UNIT>(0, static_cast<int>(row) * QUERY_UNIT, QUERY_UNIT);
  ListWriter writer(args, BLANK_ENTRY + 1 + index * args.row_room, band, WALKS_ROWS);
  NO_UNROLL
  for (u32 first = 0; first < args.key_units; first += STRIDE_UNITS) {
    const u32 first_block = first / args.block_columns;
    const u8* const flags = flags_from(args, batch, plane % args.list_heads, row / args.block_rows, first_block);
    bool keeps[WORDS];
    UNROLL
    for (int w = 0; w < WORDS; w++) {
      const u32 unit = first + 32 * w + lane_index(), inside = min(unit, args.key_units - 1);
      const int key = static_cast<int>(inside) * KEY_UNIT;
      keeps[w] = band.has(static_cast<int>(unit)) & (flags[inside / args.block_columns - first_block] != 0) &
                 (key < block_end(args, static_cast<int>(batch), key));
    }
    UNROLL
    for (int w = 0; w < WORDS; w++) {
      const u32 unit = first + 32 * w + lane_index();
      const Marks marks = writer.add(keeps[w], static_cast<int>(unit), unit * KEY_UNIT);
      if (COUNTS_COLUMNS && lane_index() == 0 && unit < args.key_units) marks_at(args, plane, row, unit) = marks;
    }
  }
  writer.finish(index);
}

// The columns' lists lie end to end, so one begins after as many entries as all the rows keep before its column.
DEVICE void list_column(const ListArguments& args, u32 index) {
  const u32 column = index % args.key_units, batch_head = index / args.key_units;
  const u32 first_head = batch_head % args.column_heads * args.column_query_heads;
  const u32 first_plane = batch_head / args.column_heads * args.list_heads, pairs = args.query_units * args.group;
  const auto marks_of = [&](u32 pair) {
    const u32 plane = first_plane + (first_head + pair % args.group) / args.plane_heads;
    return pair < pairs ? marks_at(args, plane, pair / args.group, column) : Marks{};
  };
  u32 before = 0;
  UNROLL_BY(4)
  for (u32 pair = lane_index(); WALKS_COLUMNS && pair < pairs; pair += 32) {
    const Marks marks = marks_of(pair);
    before += marks.before + count_bits(marks.kept & low_bits(static_cast<int>(column % 32)));
  }
  UNROLL
  for (int lanes = 1; lanes < 32; lanes *= 2) before += shuffle_bits_xor(before, lanes);

  const Mask mask = {args.q_len, args.kv_len, args.lower, args.upper};
  const Blocks band = mask.transposed().blocks<QUERY_UNIT>(0, static_cast<int>(column) * KEY_UNIT, KEY_UNIT);
  const u32 rows_before = (WALKS_ROWS ? args.row_lists : 0) + batch_head * pairs;
  ListWriter writer(args, BLANK_ENTRY + 1 + rows_before * args.row_room + before, band, WALKS_COLUMNS);
  NO_UNROLL
  for (u32 pair = lane_index(); pair - lane_index() < pairs; pair += 32) {
    const u32 row = pair / args.group;
    writer.add(marks_of(pair).kept >> column % 32 & 1, static_cast<int>(row), row | pair % args.group << UNIT_BITS);
  }
  writer.finish(args.row_lists + index);
}

template <class Make>
DEVICE void make_lists(u32 count, Make make) {
  NO_UNROLL
  for (u32 index = cta_index() * LISTING_WARPS + thread_index() / 32; index < count;
       index += cta_count() * LISTING_WARPS) {
    make(index);
  }
}
