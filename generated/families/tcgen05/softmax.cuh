// The online softmax of a thread that has a whole row to itself, and so needs no shuffles.
//
// The row's weights are Weights::TOP * 2^((x - reference) * factor). The reference stands in for the running maximum,
// and moves only when a weight would pass TOP by over 2^HEADROOM_LOG2. With HEADROOM_LOG2 = 0 it is the maximum.
#pragma once

#include "../../forward/softmax_rows.cuh"
#include "../../ptx/float_pair.cuh"

DEVICE FloatPair both(float x) { return {x, x}; }

// Returns 2^x, for x below 128, without the special function units, which would otherwise bound the kernel's speed.
// Adding ROUNDER leaves the biased exponent of x's nearest integer in the sum's low bits, and a polynomial gives 2 to
// the rest, within 3e-6. An integer x has an exact result, and one below -126.5 gives 0.
DEVICE FloatPair polynomial_exp2(FloatPair x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;
  x = {max_or_nan(x.low, -127.f), max_or_nan(x.high, -127.f)};
  const FloatPair sum = x + both(ROUNDER), rest = x + multiply_add(sum, both(-1.f), both(ROUNDER));
  FloatPair power = multiply_add(both(0.00958286226f), rest, both(0.0559064634f));
  power = multiply_add(power, rest, both(0.240240991f));
  power = multiply_add(power, rest, both(0.693124175f));
  power = multiply_add(power, rest, both(1.f));
  const auto exponent = [](float bits) { return float_from_bits(bits_from_float(bits) << 23); };
  return power * FloatPair{exponent(sum.low), exponent(sum.high)};
}

template <class Weights>
class RowSoftmax {
 public:
  DEVICE explicit RowSoftmax(float unit) : unit(unit), factor(fminf(unit * LOG2_E, LARGEST)) {}

  // Moves the reference if a block's scores call for it, and returns the factor by which O must then shrink.
  template <class Scores>
  DEVICE float look(Scores& scores) {
    float chains[4] = {-LARGEST, -LARGEST, -LARGEST, -LARGEST};
    UNROLL
    for (int i = 0; i < Scores::COUNT / 2; i++)
      chains[i % 4] = max_of_three(chains[i % 4], scores.value[2 * i], scores.value[2 * i + 1]);
    const float maximum = fmaxf(max_of_three(chains[0], chains[1], chains[2]), chains[3]);
    const float rise = (maximum - reference) * factor, shrink = rise > HEADROOM_LOG2 ? fast_exp2(-rise) : 1.f;
    reference = rise > HEADROOM_LOG2 ? maximum : reference;
    sums = sums * both(shrink);

    // The rounding error of `shift` would show in the weights of a row whose reference is far from 0. Such a row
    // subtracts the reference from its scores instead.
    const float subtracted = fabsf(reference) * factor > FAR_EXPONENT ? reference : 0.f;
    shift = fmaf(subtracted - reference, factor, Weights::TOP_LOG2);
    if (__builtin_expect(any_lane(subtracted != 0.f), 0)) {
      UNROLL
      for (float& score : scores.value) score -= subtracted;
    }
    return shrink;
  }

  // Turns the COUNT scores from `first` on into weights, in place.
  template <int COUNT, class Scores>
  DEVICE void weigh(Scores& scores, int first) {
    UNROLL
    for (int i = first; i < first + COUNT; i += 2) {
      FloatPair x = multiply_add({scores.value[i], scores.value[i + 1]}, both(factor), both(shift));
      x = i % 32 < POLYNOMIAL_SCORES ? polynomial_exp2(x) : FloatPair{fast_exp2(x.low), fast_exp2(x.high)};
      sums = sums + x;
      scores.value[i] = x.low, scores.value[i + 1] = x.high;
    }
  }

  // Keeps ptxas from weighing later scores ahead of this point, where they would delay what came before it.
  DEVICE void hold_back() { shift = shuffle(shift, lane_index()); }

  DEVICE RowResults<1> finish() const {
    const float total = sums.low + sums.high;
    RowResults<1> result;
    result.set(0, reference, unit, total * (1.f / Weights::TOP));
    result.gain[0] = fast_reciprocal(total * Weights::UNIT);
    return result;
  }

 private:
  static constexpr float LARGEST = 0x1.fffffep127f, FAR_EXPONENT = 1 << (22 - PRECISION_BITS);

  float unit, factor;  // a score is x * unit, and factor is unit * log2(e)
  float reference = -LARGEST;
  float shift = 0.f;    // a weight's exponent is x * factor + shift
  FloatPair sums = {};  // of the even and the odd keys' weights, before rounding
};
