// Online softmax without a running maximum.
//
// A row's weights are 2^(REFERENCE_LOG2 + (x - reference) * factor). The reference starts as the first
// block's maximum, and moves only to a maximum that lies over 2^HEADROOM_LOG2 above it. That is rare, so a
// block is normally weighed blind, and its sums show whether it must be done again with a look at the
// maximum. After a move the warp looks first for a while, which bounds the cost of rising scores.
//
// Either way gives the same bits, so a row's result never depends on the rows or tiles around it.
// With HEADROOM_LOG2 = 0 this is the classic update.
#pragma once

#include "fragment.cuh"

template <class Element, class Scores>
class Softmax {
 public:
  static constexpr int ROWS = Scores::ROWS;

  struct Result {
    float gain[ROWS];  // turns the summed outputs into O
    float lse[ROWS];
    bool empty[ROWS];  // saw no key
  };

  DEVICE explicit Softmax(float unit) : unit(unit), factor(fminf(unit * LOG2_E, LARGEST)) {}

  template <class Weights>
  DEVICE void first_block(Scores& scores, Weights& weights) {
    find_maxima(scores, reference);
    settle_shifts(scores);
    weigh(scores, weights, sum);
    UNROLL
    for (int r = 0; r < ROWS; r++) excess[r] = 0.f;
  }

  template <class Weights, class Outputs>
  DEVICE void next_block(Scores& scores, Weights& weights, Outputs& outputs) {
    float part[ROWS];
    NO_UNROLL
    for (bool looks = HEADROOM_LOG2 == 0 || wary_blocks > 0;; looks = true) {
      if (__builtin_expect(looks, HEADROOM_LOG2 == 0)) {
        move_references(scores, outputs);
        settle_shifts(scores);
      }
      weigh(scores, weights, part);
      if (HEADROOM_LOG2 == 0 || __builtin_expect(!any_row_exceeds(part, PEAK), 1)) break;
      if (looks || !any_row_exceeds(part, LIMIT)) {
        add_excess(part);
        break;
      }
    }
    UNROLL
    for (int r = 0; r < ROWS; r++) sum[r] += part[r];
  }

  DEVICE Result finish() const {
    Result result;
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const float total = Scores::sum_across_row(sum[r]), divisor = Scores::sum_across_row(sum[r] + excess[r]);
      result.empty[r] = total == 0.f;
      result.gain[r] = fast_reciprocal(divisor);
      result.lse[r] = fmaf(reference[r], unit, fast_log2(total * (1.f / UNIT_WEIGHT)) * (1.f / LOG2_E));
    }
    return result;
  }

 private:
  static constexpr float LOG2_E = 1.4426950408889634f;
  static constexpr float LARGEST = 0x1.fffffep127f;
  static constexpr float UNIT_WEIGHT = 1.f / (u64{1} << -REFERENCE_LOG2);
  static constexpr float LIMIT = UNIT_WEIGHT * (u64{1} << HEADROOM_LOG2);
  static constexpr float PEAK = UNIT_WEIGHT * 256.f;
  static constexpr float FAR_EXPONENT = 1024.f;
  static constexpr int WARY_BLOCKS = 32;
  // Half a binade keeps the look at a maximum from moving a reference that the sums would have let stand.
  static constexpr float MOVE_LOG2 = HEADROOM_LOG2 > 0 ? HEADROOM_LOG2 + 0.5f : 0.f;

  const float unit, factor;
  float reference[ROWS];
  float shift[ROWS];   // the exponent is x * factor + shift
  float sum[ROWS];     // of this thread's weights
  float excess[ROWS];  // what rounding added to them, where that matters
  int wary_blocks = 0;

  DEVICE static bool any_row_exceeds(const float (&part)[ROWS], float bound) {
    float most = part[0];
    UNROLL
    for (int r = 1; r < ROWS; r++) most = fmaxf(most, part[r]);  // a NaN row must not speak for the others
    return any_lane(most > bound);
  }

  // A row with no visible score gets -LARGEST, so that no later step subtracts infinities.
  DEVICE static void find_maxima(const Scores& scores, float (&maximum)[ROWS]) {
    UNROLL
    for (int r = 0; r < ROWS; r++) maximum[r] = -LARGEST;
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) {
      maximum[Scores::row_of(i)] = fmaxf(maximum[Scores::row_of(i)], scores.value[i]);
    }
    UNROLL
    for (int r = 0; r < ROWS; r++) maximum[r] = Scores::max_across_row(maximum[r]);
  }

  template <class Outputs>
  DEVICE void move_references(const Scores& scores, Outputs& outputs) {
    float maximum[ROWS], rise[ROWS];
    find_maxima(scores, maximum);
    UNROLL
    for (int r = 0; r < ROWS; r++) rise[r] = (maximum[r] - reference[r]) * factor;
    wary_blocks = max(wary_blocks - 1, 0);
    if (!any_row_exceeds(rise, MOVE_LOG2)) return;

    wary_blocks = WARY_BLOCKS;
    float gain[ROWS];
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const bool moves = rise[r] > MOVE_LOG2;
      gain[r] = moves ? fast_exp2(-rise[r]) : 1.f;
      reference[r] = moves ? maximum[r] : reference[r];
      sum[r] *= gain[r];
      excess[r] *= gain[r];
    }
    UNROLL
    for (int i = 0; i < Outputs::COUNT; i++) outputs.value[i] *= gain[Outputs::row_of(i)];
  }

  // Far from 0, the rounding of a shift would swamp the exponent. Such a row subtracts its reference from its
  // scores instead, and so must come here for every block.
  DEVICE void settle_shifts(Scores& scores) {
    float distance[ROWS], subtracted[ROWS];
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      distance[r] = fabsf(reference[r]) * factor;
      subtracted[r] = distance[r] > FAR_EXPONENT ? reference[r] : 0.f;
      shift[r] = fmaf(subtracted[r] - reference[r], factor, REFERENCE_LOG2);
    }
    if (__builtin_expect(!any_row_exceeds(distance, FAR_EXPONENT), 1)) return;
    wary_blocks = max(wary_blocks, 1);
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) scores.value[i] -= subtracted[Scores::row_of(i)];
  }

  // One FFMA and one MUFU a score. Leaves the scores intact, so that it can be done again.
  template <class Weights>
  DEVICE void weigh(const Scores& scores, Weights& weights, float (&part)[ROWS]) const {
    UNROLL
    for (int r = 0; r < ROWS; r++) part[r] = -0.f;  // unlike +0, the compiler may drop it from a sum
    UNROLL
    for (int i = 0; i < Scores::COUNT; i += 2) {
      const int r = Scores::row_of(i);
      const float low = fast_exp2(fmaf(scores.value[i], factor, shift[r]));
      const float high = fast_exp2(fmaf(scores.value[i + 1], factor, shift[r]));
      weights.set_pair(i / 2, low, high);
      part[r] += low + high;
    }
  }

  // A key that dwarfs the reference enters O with its weight rounded, so it must divide O rounded too.
  // Its weight is all of its thread's part, or nearly.
  DEVICE void add_excess(const float (&part)[ROWS]) {
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const float scaled = part[r] * (1.f / PEAK);  // in range for either dtype
      excess[r] = fmaf(scaled > 1.f ? Element::round(scaled) - scaled : 0.f, PEAK, excess[r]);
    }
  }
};
