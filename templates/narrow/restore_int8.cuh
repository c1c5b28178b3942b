// This Restore turns the accumulators of an INT8 Q K' into floats. They are integers, and lack the scales of their
// query and of their key's group. INT4 has the same scales.
#pragma once

#include "../ptx/memory.cuh"
#include "../work/work.cuh"
#include "scales.cuh"

template <class Where>
class RestoreInt8 {
  using Scores = typename Where::Scores;

 public:
  DEVICE RestoreInt8(const Arguments& args, const Work& work, const Where& place) {
    const Span queries = work.sequence.queries(args), keys = work.sequence.keys(args);
    const float *const of_queries = args.q_scales.first_row(queries, work.head), *const of_keys = args.k_scales.row(
                                                                                     keys.batch, 0, work.kv_head);
    UNROLL
    for (int r = 0; r < Scores::ROWS; r++) {
      q_scale[r] = load_global_if(of_queries + place.rows[r] * args.q_scales.token_stride, queries.has(place.rows[r]));
    }
    UNROLL
    for (int i = 0; i < Scores::WIDTH / 2; i++) {
      if (first_of_group(i) != i) continue;
      const int key = place.key(i), group = group_of_key(keys, work.sequence.batch, key);
      k_scale[i] = load_global_if(of_keys + group * args.k_scales.token_stride, keys.has(key));
    }
  }

  DEVICE void apply(Scores& scores) const {
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) {
      const float scale = q_scale[Scores::row_of(i)] * k_scale[first_of_group(i)];
      scores.value[i] = float_from_integer(scores.value[i]) * scale;
    }
  }

 private:
  // Groups of keys begin at multiples of 64. If a block has only whole groups, or lies within one, a lane needs just
  // one scale for each.
  static constexpr bool IS_ALIGNED = (TILE_KV % 64 == 0 || 64 % TILE_KV == 0) && (!Mask::HAS_LOWER || ALIGNS_BLOCKS);

  float q_scale[Scores::ROWS], k_scale[Scores::WIDTH / 2];

  DEVICE static constexpr int first_of_group(int i) { return i % (Scores::WIDTH / 2) & (IS_ALIGNED ? ~31 : ~2); }
};
