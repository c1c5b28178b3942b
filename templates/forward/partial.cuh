// The workspace of split-KV. Each part of a split tile leaves its result in a slot, and join.cuh joins them.
#pragma once

#include "../core/rows.cuh"
#include "../work/cut.cuh"
#include "scoring.cuh"

// A Label tells the join what a slot holds. The parts of a tile have consecutive slots.
struct alignas(16) Label {
  u32 part, parts;  // `parts` is 0 if the slot holds nothing
  int row, head;    // the tile's first row and query head
  Span queries;
  float unit, v_descale;
};

struct alignas(8) RowTotal {
  float reference, total;  // the LSE in two parts, as core/state.cuh keeps it
};

struct alignas(128) Partial {
  float mean[TILE_Q][V_HEAD_DIM];  // O over this part's keys alone
  RowTotal totals[TILE_Q];
  Label label;
};
static_assert(sizeof(Partial) == PARTIAL_BYTES, "the launch descriptor must count the same size");

// The workspace begins with the count of slots in use, padded to a Partial's alignment.
template <class AnyArguments>
DEVICE Partial* partials_of(const AnyArguments& args) {
  return reinterpret_cast<Partial*>(args.partials + alignof(Partial) / sizeof(u32));
}

DEVICE void note_slots(const Arguments& args, u32 slots) {
  if (SPLITS_KEYS && args.slots) *args.partials = slots;
}

// Narrows a whole tile to one of its parts, and labels that part's slot if `labels`. A tile that is shorter than the
// cut foresaw has fewer parts, and the last part of a longer one takes all that is left.
template <class AnyWork>
DEVICE void take_part(const Arguments& args, AnyWork& work, const Cut& cut, u32 part, u32 first_slot, bool labels) {
  if constexpr (SPLITS_KEYS) {
    const u32 parts = min(ceil_div(work.blocks, cut.part_blocks), cut.parts);
    const bool is_partial = part < parts && parts > 1;
    work.first_block = part * cut.part_blocks,
    work.slot = is_partial ? static_cast<int>(first_slot + part) : Work::WHOLE;
    work.blocks = part + 1 < parts ? static_cast<int>(cut.part_blocks) : work.blocks - work.first_block;
    if (part >= parts) work.blocks = Work::GAP;
    if (!labels) return;
    partials_of(args)[first_slot + part].label = {part,
                                                  is_partial ? parts : 0,
                                                  work.row,
                                                  work.head,
                                                  work.sequence.queries(args),
                                                  score_unit(work.scale(args)),
                                                  work.v_descale()};
  }
}

// Stores a warp's rows of a part's result, in CHANNELS from `first_channel` on. `first_row` counts from the start of
// the tile.
template <int CHANNELS = V_HEAD_DIM, class Outputs, class Result>
DEVICE void store_partial(const Arguments& args, const Work& work, int first_row, const Outputs& outputs,
                          const Result& result, int first_channel = 0) {
  Partial& partial = partials_of(args)[work.slot];
  const u32 rows = packing_of(args).rows(work.sequence.queries(args).count);
  store_means<CHANNELS>(outputs, result, [&](int r) -> float* {
    const int row = first_row + Outputs::row(r);
    if (static_cast<u32>(work.row + row) >= rows) return nullptr;
    if (first_channel + Outputs::first_column() == 0) partial.totals[row] = {result.reference[r], result.total[r]};
    return &partial.mean[row][first_channel];
  });
}
