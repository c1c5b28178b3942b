// The bias's gradient, which is dS. Several CTAs contribute to a broadcast element, so it is added atomically.
#pragma once

#include "bias.cuh"

struct LearnedBias {
  static constexpr bool IS_ON = true;

  template <class Where, class AnyScore, class Value>
  DEVICE static void learn(const Arguments& args, const Work& work, const Where& place, const AnyScore& /*score*/,
                           Value d_score) {
    if (!args.d_bias.data) return;
    UNROLL
    for (int i = 0; i < Where::Scores::COUNT; i++) {
      const bool lies_inside = place.query(i) >= 0 && place.query(i) < args.q_len && place.key(i) < args.kv_len;
      if (lies_inside) add_atomically(bias_at(args, work, args.d_bias, place, i), d_score(i));
    }
  }
};
