// State: what attention over some of a row's keys comes to, in CHANNELS of its channels. Joining two is attention over
// both sets. The LSE is reference * unit + ln(total), and stays in two parts because a huge one would lose the second.
#pragma once

#include "../ptx/math.cuh"

template <int CHANNELS>
struct State {
  static constexpr float LARGEST = 0x1.fffffep127f;

  float reference = -LARGEST, total = 0.f;
  float mean[CHANNELS] = {};  // 0 if the total is

  DEVICE void join(const State& other, float unit) {
    const float most = fmaxf(reference, other.reference), factor = fminf(unit * LOG2_E, LARGEST);
    const float own = total * fast_exp2((reference - most) * factor);
    const float added = other.total * fast_exp2((other.reference - most) * factor);
    reference = most, total = own + added;
    const float inverse = total == 0.f ? 0.f : fast_reciprocal(total);
    UNROLL
    for (int c = 0; c < CHANNELS; c++) mean[c] = fmaf(mean[c], own * inverse, other.mean[c] * (added * inverse));
  }

  DEVICE float lse(float unit) const { return fmaf(reference, unit, fast_log2(total) * (1.f / LOG2_E)); }
};
