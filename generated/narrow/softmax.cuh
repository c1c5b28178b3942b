// This is the online softmax for weights (P) in FP8 or FP4.
//
// Each block's weights are relative to its own maximum, so a dominant key flushes only its own block's weights to 0.
// The block's P V starts from zero, since FP8 tensor cores keep only 14 bits of an accumulator. It is then added to the
// FP32 outputs through a gain, which relates the block's maximum to the row's reference. The reference stands in for
// the running maximum, and moves only when a gain would exceed 2^BLOCK_HEADROOM_LOG2.
#pragma once

#include "../forward/softmax_rows.cuh"
#include "weights.cuh"

template <class Scores>
class Softmax {
 public:
  static constexpr int ROWS = Scores::ROWS;
  using Result = RowResults<ROWS>;

  DEVICE void set_unit(float score_unit) { unit = score_unit, factor = fminf(unit * LOG2_E, LARGEST); }

  template <class Outputs>
  DEVICE void begin(Outputs& outputs) {
    UNROLL
    for (int r = 0; r < ROWS; r++) reference[r] = -LARGEST, sum[r] = 0.f;
    UNROLL
    for (float& output : outputs.value) output = 0.f;
    has_plain_references = false;
  }

  template <class Weights, class Outputs>
  DEVICE void next_block(Scores& scores, Weights& weights, Outputs& outputs) {
    weigh(scores, look(scores, weights, outputs), weights);
  }

  // `look` and `weigh` are next_block in two parts, so that a caller can add the previous block's P V to the outputs
  // between them. `look` finds the block's maxima, and `weigh` computes its weights.
  struct Maxima {
    float maximum[ROWS], base[ROWS];  // `base` is what a row subtracts from its scores before exp2
    Pending<Scores> pending;
  };

  template <class Weights, class Outputs>
  DEVICE Maxima look(Scores& scores, Weights& weights, Outputs& outputs, bool is_first = false) {
    // Some lane holds each row's maximum, so the tests for the rare path need not wait for the shuffles.
    Maxima found;
    bool is_rare = false;
    if (TESTS_SIGNS && __builtin_expect(has_plain_references, 1)) {
      find_own_positive_maxima(scores, found.maximum);
    } else {
      find_own_maxima(scores, found.maximum);
      UNROLL
      for (const float maximum : found.maximum) is_rare |= lies_far(maximum);
    }
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      is_rare |= rise(found, r) > BLOCK_HEADROOM_LOG2;
      found.base[r] = found.maximum[r] = Scores::max_across_row(found.maximum[r]);
    }
    if (__builtin_expect(any_lane(is_rare), 0)) {
      subtract_far_bases(scores, found);
      move_references(found, weights.gain, outputs, is_first);
    }
    return found;
  }

  // Acts as `look` on integer accumulators, which `weigh` then takes as they are. Returns false if the block needs the
  // rare path, for which the caller must restore the scores and call `look`.
  DEVICE bool look_at_integers(const Scores& scores, Maxima& found) const {
    found.pending.find_own_maxima(scores, found.maximum);
    bool is_rare = false;
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      is_rare |= lies_far(found.maximum[r]) | (rise(found, r) > BLOCK_HEADROOM_LOG2);
      found.base[r] = found.maximum[r] = Scores::max_across_row(found.maximum[r]);
    }
    return !any_lane(is_rare);
  }

  template <class Weights>
  DEVICE void weigh(Scores& scores, const Maxima& found, Weights& weights) {
    raise</*SUMS=*/true>(scores, found, weights, [&](int i) {
      if (i == Scores::COUNT - 1) weights.set(scores);
    });
  }

  // Acts as `weigh`, but calls use(step) as soon as an MMA step's 32 keys have their weights. Where P V itself gives
  // each row's total, `sum` serves only the LSE, and SUMS says whether to keep it.
  template <bool SUMS, class Weights, class Use>
  DEVICE void weigh_in_steps(Scores& scores, const Maxima& found, Weights& weights, Use use) {
    raise<SUMS>(scores, found, weights, [&](int i) {
      if (i % 16 == 15) weights.set_step(scores, i / 16), use(i / 16);
    });
  }

  // Reads each row's total from the channels of ones after V's. It must be called before `finish`. A row for which
  // sees_keys(r) is false may have met a block that was never laid out, so its channels mean nothing.
  template <class Outputs, class SeesKeys>
  DEVICE void take_totals(const Outputs& outputs, SeesKeys sees_keys) {
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const float* const pair = &outputs.value[V_HEAD_DIM / 2 + 2 * r];
      rounded_total[r] = Scores::sum_across_row(sees_keys(r) ? pair[0] + pair[1] : 0.f);
    }
  }

  DEVICE Result finish() const {
    Result result;
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const float total = Scores::sum_across_row(sum[r]);
      result.set(r, reference[r], unit, total * (1.f / ValueWeights<TILE_KV>::TOP));
      if (TOTAL_CHANNELS) result.empty[r] = rounded_total[r] == 0.f;
      result.gain[r] = fast_reciprocal((TOTAL_CHANNELS ? rounded_total[r] : total) * ValueWeights<TILE_KV>::UNIT);
    }
    return result;
  }

 private:
  static constexpr float LARGEST = 0x1.fffffep127f;
  static constexpr float BLOCK_HEADROOM_LOG2 = 16.f, FAR_EXPONENT = 1 << 14;

  float unit, factor;
  float reference[ROWS];
  float sum[ROWS];  // the sum of this thread's weights, each times its block's gain
  float rounded_total[ROWS];
  bool has_plain_references = false;  // true if no reference is negative and none lies far from 0

  DEVICE float rise(const Maxima& found, int r) const { return (found.maximum[r] - reference[r]) * factor; }
  DEVICE bool lies_far(float x) const { return fabsf(x) * factor > FAR_EXPONENT; }

  // Turns the scores into weights in place, and calls after(i) for each.
  template <bool SUMS, class Weights, class After>
  DEVICE void raise(Scores& scores, const Maxima& found, Weights& weights, After after) {
    float part[ROWS];
    UNROLL
    for (float& x : part) x = -0.f;  // unlike +0, the compiler may drop it from a sum
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) {
      const int r = Scores::row_of(i);
      const float number = found.pending.number(scores.value[i]), slope = found.pending.scale(i) * factor;
      scores.value[i] = fast_exp2(fmaf(number, slope, fmaf(-found.base[r], factor, Weights::TOP_LOG2)));
      if (i % 2) part[r] += scores.value[i - 1] + scores.value[i];
      after(i);
    }
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      weights.gain[r] = fast_exp2(rise(found, r));
      if (SUMS) sum[r] = fmaf(part[r], weights.gain[r], sum[r]);
    }
  }

  // For a base far from 0, the rounding of base * factor would show in the weights. Such a row subtracts the base from
  // its scores first.
  DEVICE void subtract_far_bases(Scores& scores, Maxima& found) const {
    float far[ROWS];
    bool is_far = false;
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      far[r] = lies_far(found.base[r]) ? found.base[r] : 0.f;
      found.base[r] -= far[r], is_far |= far[r] != 0.f;
    }
    if (!any_lane(is_far)) return;
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) scores.value[i] -= far[Scores::row_of(i)];
  }

  template <class Outputs>
  DEVICE void move_references(const Maxima& found, float (&pending_gain)[ROWS], Outputs& outputs, bool is_first) {
    float shrink[ROWS];
    bool is_odd = false;
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const bool moves = rise(found, r) > BLOCK_HEADROOM_LOG2;
      shrink[r] = moves ? fast_exp2(-rise(found, r)) : 1.f;
      reference[r] = moves ? found.maximum[r] : reference[r];
      sum[r] *= shrink[r], pending_gain[r] *= shrink[r];
      is_odd |= reference[r] < 0.f || lies_far(reference[r]);
    }
    if (TESTS_SIGNS) has_plain_references = !any_lane(is_odd);
    if (is_first) return;
    UNROLL
    for (int i = 0; i < Outputs::COUNT; i++) outputs.value[i] *= shrink[Outputs::row_of(i)];
  }
};
