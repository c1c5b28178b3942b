// The filter for a layout's short blocks (lists.cuh). It hides the keys past a block's true length.
#pragma once

#include "../../work/work.cuh"
#include "lists.cuh"

// Returns the end of the keys that a tile may read, within this key's block of the layout.
DEVICE int keys_end(const Arguments& args, const Work& work, int key) {
  return min(work.key_limit, block_end(args, work.sequence.batch, key));
}

// Returns whether any query of the work's KV head keeps this key's block.
DEVICE bool is_kept(const Arguments& args, const Work& work, u32 key) {
  return column_list(args, work.sequence.batch, work.kv_head, min(key, static_cast<u32>(args.kv_len - 1))).count > 0;
}

// Finding a block's end takes its entry in the list, and then a load that depends on it. The forward would wait for
// those before it issued Q K'. So it looks late, in is_mixed, when it has to wait for P V anyway.
template <class Where, bool LOOKS_LATE>
class ShortBlock {
  using Scores = typename Where::Scores;

 public:
  DEVICE ShortBlock(const Arguments& args, const Work& work, const Where& place)
      : args(args), work(work), first_key(Where::OF_KEYS ? place.rows[0] : place.first_column) {
    if (!LOOKS_LATE) look();
  }

  DEVICE bool is_mixed() const {
    if (LOOKS_LATE) look();
    return any_lane(hides(Scores::COUNT - 1));
  }

  DEVICE bool hides(int i) const {
    return (Where::OF_KEYS ? Scores::row(Scores::row_of(i)) - Scores::row(0) : Scores::column_of(i)) >= room;
  }

 private:
  const Arguments& args;
  const Work& work;
  int first_key;
  mutable int room = 0;  // the keys from this thread's first one up to the block's end

  DEVICE void look() const {
    room = (Where::OF_KEYS ? work.key_limit : keys_end(args, work, first_key) - Scores::first_column()) - first_key;
  }
};
