// The filter for a layout's short blocks (lists.cuh). It hides the keys past a block's true length.
#pragma once

#include "../../work/work.cuh"
#include "lists.cuh"

// Returns the end of the keys that a tile may read, within this key's block of the layout.
DEVICE int keys_end(const Arguments& args, const Work& work, int key) {
  return min(work.key_limit, block_end(args, work.sequence.batch, key));
}

template <class Where>
class ShortBlock {
  using Scores = typename Where::Scores;

 public:
  DEVICE ShortBlock(const Arguments& args, const Work& work, const Where& place)
      : room(Where::OF_KEYS ? work.key_limit - place.rows[0]
                            : keys_end(args, work, place.first_column) - place.column(0)) {}

  DEVICE bool is_mixed() const { return any_lane(hides(Scores::COUNT - 1)); }

  DEVICE bool hides(int i) const {
    return (Where::OF_KEYS ? Scores::row(Scores::row_of(i)) - Scores::row(0) : Scores::column_of(i)) >= room;
  }

 private:
  int room;  // the keys from this thread's first one up to the block's end
};
