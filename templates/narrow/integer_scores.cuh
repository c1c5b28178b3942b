// This file lets the softmax take the accumulators of an INT8 Q K' as they are.
//
// Restoring a score takes a conversion and a product, and both would delay the search for the block's maxima. But a
// lane's scores of one row share a scale for every 64 keys. So the search compares the integers, and scales only each
// group's winner. The scale then joins the factor of the exponent, and the conversion runs beside the exponentials,
// where the SM has issue slots to spare.
#pragma once

#include "../ptx/math.cuh"

// A Pending is what a block's values still lack to be scores. By default they lack nothing.
template <class Scores>
class Pending {
  static constexpr int ROWS = Scores::ROWS, GROUPS = Scores::WIDTH / 64;

 public:
  DEVICE Pending() {
    UNROLL
    for (int i = 0; i < ROWS * GROUPS; i++) scales[i / GROUPS][i % GROUPS] = 1.f;
  }

  // `k_scales` has four scales for every 64 keys, one for each lane of a row. No scale may be negative.
  DEVICE Pending(const float (&q_scales)[ROWS], const float* k_scales) : are_integers(true) {
    UNROLL
    for (int i = 0; i < ROWS * GROUPS; i++) {
      scales[i / GROUPS][i % GROUPS] = q_scales[i / GROUPS] * k_scales[i % GROUPS * 4 + lane_index() % 4];
    }
  }

  // Value i's score is number(value) * scale(i).
  DEVICE float number(float value) const { return float_from_integer_if(value, are_integers); }
  DEVICE float scale(int i) const { return scales[Scores::row_of(i)][group_of(i)]; }

  // Turns integers into scores, for a block that needs a mask or the softmax's rare path.
  DEVICE void restore(Scores& scores) const {
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) scores.value[i] = float_from_integer(scores.value[i]) * scale(i);
  }

  // Finds the maximum of this thread's scores in each row, from the integers.
  DEVICE void find_own_maxima(const Scores& scores, float (&maximum)[ROWS]) const {
    float winners[ROWS][GROUPS];
    UNROLL
    for (int i = 0; i < Scores::COUNT; i += 2) {
      float& winner = winners[Scores::row_of(i)][group_of(i)];
      const bool is_first = Scores::column_of(i) % 64 == 0;
      winner = max_as_integers(is_first ? scores.value[i] : winner, scores.value[i], scores.value[i + 1]);
    }
    UNROLL
    for (int i = 0; i < ROWS * GROUPS; i++) {
      const int r = i / GROUPS, group = i % GROUPS;
      const float score = float_from_integer(winners[r][group]) * scales[r][group];
      maximum[r] = group ? fmaxf(maximum[r], score) : score;
    }
  }

 private:
  bool are_integers = false;
  float scales[ROWS][GROUPS];

  DEVICE static constexpr int group_of(int i) { return Scores::column_of(i) / 64; }
};
