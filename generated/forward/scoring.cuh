// What the forward does to a block around the softmax: scale, score modifiers and masks before it, and dropout after
// it.
#pragma once

#include "../core/score.cuh"

// The softmax takes values x whose score is x * unit, and folds the positive unit into its exponent. With no score
// modifiers (PLAIN_SCORES), x is the raw q.k and the unit is the scale, which therefore costs nothing. A scale that is
// zero or negative is then applied on the masking path, so the kernel must treat every block as mixed: mixes_all.
DEVICE float score_unit(float scale) { return !PLAIN_SCORES || scale == 0.f ? 1.f : fabsf(scale); }
DEVICE bool mixes_all(float scale) { return PLAIN_SCORES && scale <= 0.f; }

// Serves one block. Construct it before the block's Q K', so that the features' loads overlap the GEMM.
template <class Scores>
class Scoring {
 public:
  template <class AnyPlace = Place<Scores>>
  DEVICE Scoring(const Arguments& args, const Work& work, const AnyPlace& place)
      : args(args),
        work(work),
        place(place),
        restore(args, work, place),
        score(args, work, place),
        sieve(args, work, place) {}

  // Turns the accumulators of Q K' into the softmax's input, with -inf for hidden scores. `is_mixed` says that the
  // block needs the causal, window or end-of-sequence mask.
  DEVICE void adjust(Scores& scores, bool is_mixed) const {
    restore.apply(scores);
    if (!PLAIN_SCORES || (is_mixed && mixes_all(work.scale(args)))) {
      const float sign = work.scale(args) < 0.f ? -1.f : 0.f;
      UNROLL
      for (int i = 0; i < Scores::COUNT; i++) {
        float derivative = 1.f;
        scores.value[i] = PLAIN_SCORES ? scores.value[i] * sign : score.of(args, scores.value[i], i, derivative);
      }
    }
    if (is_mixed) hide(scores, band_of<Side>(args, work).visible(place));
    sieve.apply(scores);
  }

  // Whether a mask may hide any of the warp's scores.
  DEVICE bool may_hide(bool is_mixed) const { return sieve.is_mixed() | is_mixed; }

  // Applies dropout: zeroes the dropped weights. The softmax has already summed them, and finish_rows rescales the
  // rest.
  template <class Weights>
  DEVICE void thin(Weights& weights) const {
    if constexpr (Dropout::IS_ON) {
      const Dropout dropout(args, work, work.head);
      const auto keeps = [&](int i) { return dropout.keeps(args, place.query(i), place.key(i)); };
      UNROLL
      for (int i = 0; i < Scores::COUNT; i += 2) weights.keep_pair(i / 2, keeps(i), keeps(i + 1));
    }
  }

 private:
  const Arguments& args;
  const Work& work;
  const Place<Scores> place;
  const Restore<Place<Scores>> restore;
  const Score<Place<Scores>> score;
  const Sieve<Side, Place<Scores>> sieve;
};
