// Online softmax for narrow weights, with the members of contracts/softmax.cuh.
//
// Each block is weighed against its own maximum, so a strong key flushes only its own block's weights to 0. The block's
// P V starts from zero, since FP8 tensor cores keep only 14 bits of a sum, and joins the FP32 outputs through a gain
// that relates its maximum to the row's reference. That moves only for a maximum 2^BLOCK_HEADROOM_LOG2 above it.
#pragma once

#include "../contracts/softmax_rows.cuh"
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
  }

  template <class AnyWeights>
  DEVICE void first_block(Scores& scores, AnyWeights& weights) {
    float maximum[ROWS];
    find_maxima(scores, maximum);
    UNROLL
    for (int r = 0; r < ROWS; r++) reference[r] = maximum[r], sum[r] = 0.f;
    weigh(scores, maximum, weights, [] {});
  }

  template <class AnyWeights, class Outputs>
  DEVICE void next_block(Scores& scores, AnyWeights& weights, Outputs& outputs) {
    next_block_blind(scores, weights, [](bool /*first_time*/) {});
    catch_up(outputs);
  }

  // The weights are left alone until await(true) returns.
  template <class AnyWeights, class Await>
  DEVICE void next_block_blind(Scores& scores, AnyWeights& weights, Await await) {
    float maximum[ROWS];
    find_maxima(scores, maximum);
    weigh(scores, maximum, weights, [&] { await(true); });
  }

  template <class Outputs>
  DEVICE void catch_up(Outputs& outputs) {
    if (__builtin_expect(outputs_lag, 0)) {
      UNROLL
      for (int i = 0; i < Outputs::COUNT; i++) outputs.value[i] *= lag[Outputs::row_of(i)];
    }
    outputs_lag = false;
  }

  DEVICE Result finish() const {
    Result result;
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const float total = Scores::sum_across_row(sum[r]);
      result.set(r, reference[r], unit, total * (1.f / Weights::TOP));
      result.gain[r] = fast_reciprocal(total * Weights::UNIT);
    }
    return result;
  }

 private:
  using Weights = ValueWeights<Scores::WIDTH>;

  static constexpr float LARGEST = 0x1.fffffep127f;
  static constexpr float BLOCK_HEADROOM_LOG2 = 16.f, FAR_EXPONENT = 1 << 14;

  float unit, factor;
  float reference[ROWS];
  float sum[ROWS];  // of this thread's weights, each times its block's gain
  float lag[ROWS];  // the factor that the latest move of the references asks of the outputs
  bool outputs_lag = false;

  // A row with no visible score gets -LARGEST.
  DEVICE static void find_maxima(const Scores& scores, float (&maximum)[ROWS]) {
    find_own_maxima(scores, maximum);
    UNROLL
    for (float& most : maximum) most = Scores::max_across_row(most);
  }

  DEVICE float rise(const float (&maximum)[ROWS], int r) const { return (maximum[r] - reference[r]) * factor; }
  DEVICE bool lies_far(float x) const { return fabsf(x) * factor > FAR_EXPONENT; }

  // Far from 0, the rounding of a shift would show in the weights. Such a row subtracts its base from its scores.
  DEVICE void follow(Scores& scores, const float (&maximum)[ROWS], float (&base)[ROWS]) {
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) {
      if (lies_far(base[Scores::row_of(i)])) scores.value[i] -= base[Scores::row_of(i)];
    }
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const bool moves = rise(maximum, r) > BLOCK_HEADROOM_LOG2;
      lag[r] = moves ? fast_exp2(-rise(maximum, r)) : 1.f;
      reference[r] = moves ? maximum[r] : reference[r];
      sum[r] *= lag[r];
      base[r] = lies_far(base[r]) ? 0.f : base[r];
    }
    outputs_lag = true;
  }

  template <class AnyWeights, class Await>
  DEVICE void weigh(Scores& scores, const float (&maximum)[ROWS], AnyWeights& weights, Await await) {
    float base[ROWS], part[ROWS];
    bool is_rare = false;
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      base[r] = maximum[r] == -LARGEST ? 0.f : maximum[r], part[r] = -0.f;
      is_rare |= rise(maximum, r) > BLOCK_HEADROOM_LOG2 || lies_far(base[r]);
    }
    if (__builtin_expect(any_lane(is_rare), 0)) follow(scores, maximum, base);
    await();
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) {
      const int r = Scores::row_of(i);
      part[r] += scores.value[i] = fast_exp2(fmaf(scores.value[i], factor, fmaf(-base[r], factor, Weights::TOP_LOG2)));
    }
    weights.set(scores);
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      weights.gain[r] = fast_exp2(rise(maximum, r));
      sum[r] = fmaf(part[r], weights.gain[r], sum[r]);
    }
  }
};
