// The gradients of the tensors that a score function reads. Many scores share an element, so it is added atomically.
#pragma once

#include "functions.cuh"

struct LearnedInputs {
  static constexpr bool IS_ON = true;

  // Goes along each row, since neighbouring keys are the likeliest to share an element.
  template <class Where, class AnyScore, class Value>
  DEVICE static void learn(const Arguments& args, const Work& work, const Where& place, const AnyScore& score,
                           Value d_score) {
    using Scores = typename Where::Scores;
    const Lengths lengths = work.sequence.lengths(args);
    functions::PendingSum sums[functions::Score::LEARNED_LOADS];
    UNROLL
    for (int r = 0; r < Scores::ROWS; r++) {
      UNROLL
      for (int i = 0; i < Scores::COUNT; i++) {
        if (Scores::row_of(i) != r) continue;
        const bool lies_inside = place.query(i) >= 0 && place.query(i) < lengths.q_len && place.key(i) < lengths.kv_len;
        score.learn_inputs(args, i, lies_inside ? d_score(i) : 0.f, sums);
      }
    }
    UNROLL
    for (functions::PendingSum& sum : sums) sum.flush();
  }
};
