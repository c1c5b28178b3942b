// A State is the partial result of attention over some of a row's keys, in CHANNELS of its channels, as split-KV needs.
// Joining states gives attention over all their keys. The LSE is reference * unit + ln(total), and is kept in those two
// parts because a huge first term would round the second away.
#pragma once

#include "../ptx/math.cuh"

template <int CHANNELS>
struct State {
  static constexpr int COUNT = CHANNELS;
  static constexpr float LARGEST = 0x1.fffffep127f;

  float reference = -LARGEST, total = 0.f;
  float mean[CHANNELS] = {};  // the normalised output; 0 if `total` is 0

  // Merges `others` into this state all at once, so that no exponential waits for another.
  template <int OTHERS>
  DEVICE void join(const State (&others)[OTHERS], float unit) {
    float most = reference, added[OTHERS];
    UNROLL
    for (const State& other : others) most = fmaxf(most, other.reference);
    const float factor = fminf(unit * LOG2_E, LARGEST), own = total * fast_exp2((reference - most) * factor);
    reference = most, total = own;
    UNROLL
    for (int i = 0; i < OTHERS; i++)
      total += added[i] = others[i].total * fast_exp2((others[i].reference - most) * factor);
    const float inverse = total == 0.f ? 0.f : fast_reciprocal(total);
    UNROLL
    for (int c = 0; c < CHANNELS; c++) {
      mean[c] *= own * inverse;
      UNROLL
      for (int i = 0; i < OTHERS; i++) mean[c] = fmaf(others[i].mean[c], added[i] * inverse, mean[c]);
    }
  }

  DEVICE float lse(float unit) const { return fmaf(reference, unit, fast_log2(total) * (1.f / LOG2_E)); }
};
