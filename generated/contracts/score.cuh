// Score: turns the products q.k into values x whose score is x * score_unit, with a positive unit.
// The softmax folds the unit into its exponent, so a positive scale costs nothing here.
#pragma once

#include "fragment.cuh"

DEVICE float score_unit(const Arguments& args) { return args.scale == 0.f ? 1.f : fabsf(args.scale); }

// Whether apply_score changes anything. If so, a schedule treats every block as mixed.
DEVICE bool score_applies(const Arguments& args) { return args.scale <= 0.f; }

template <class Scores>
DEVICE void apply_score(const Arguments& args, Scores& scores) {
  if (!score_applies(args)) return;
  const float sign = args.scale < 0.f ? -1.f : 0.f;
  UNROLL
  for (int i = 0; i < Scores::COUNT; i++) scores.value[i] *= sign;
}
