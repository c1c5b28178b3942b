// Score: turns the products q.k into scores, through the scale and then each stage in turn.
//
// A stage is built for one head. Its apply(args, score, place, i, slope) returns the new score of value i, and
// multiplies `slope` by its derivative.
#pragma once

#include "work.cuh"

template <class... Stages>
class ScoreOf : Stages... {
 public:
  static constexpr bool IS_PLAIN = sizeof...(Stages) == 0;

  ScoreOf() = default;
  DEVICE ScoreOf(const Arguments& args, const Work& work) : Stages(args, work)... {}

  template <class Where>
  DEVICE float of(const Arguments& args, float product, const Where& place, int i, float& slope) const {
    float score = multiply_rounded(product, args.scale);
    ((score = Stages::apply(args, score, place, i, slope)), ...);
    return score;
  }

  // The forward's softmax takes values x whose score is x * unit, and folds the positive unit into its exponent. A
  // plain, positive scale so costs nothing here; under any other plain one, a schedule must treat every block as mixed.
  DEVICE static float unit(const Arguments& args) { return !IS_PLAIN || args.scale == 0.f ? 1.f : fabsf(args.scale); }
  DEVICE static bool mixes_all(const Arguments& args) { return IS_PLAIN && args.scale <= 0.f; }

  template <class Scores>
  DEVICE void apply(const Arguments& args, Scores& scores, const Place<Scores>& place) const {
    if (IS_PLAIN && !mixes_all(args)) return;
    const float sign = args.scale < 0.f ? -1.f : 0.f;
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) {
      float slope = 1.f;
      scores.value[i] = IS_PLAIN ? scores.value[i] * sign : of(args, scores.value[i], place, i, slope);
    }
  }
};

// Dropout, when it is off. dropout.cuh has the same members.
struct NoDropout {
  static constexpr bool IS_ON = false;

  NoDropout() = default;
  DEVICE NoDropout(const Arguments& /*args*/, const Work& /*work*/) {}
  DEVICE static float gain(const Arguments& /*args*/) { return 1.f; }
  DEVICE static bool keeps(const Arguments& /*args*/, int /*query*/, int /*key*/) { return true; }
};

// What the forward does to one head's blocks, before the softmax and after it.
template <class Side, class Score, class Dropout>
class Scoring {
 public:
  Scoring() = default;
  DEVICE Scoring(const Arguments& args, const Work& work) : score(args, work), dropout(args, work) {}

  template <class Scores>
  DEVICE void adjust(const Arguments& args, const Work& work, Scores& scores, const Place<Scores>& place,
                     bool is_mixed) const {
    if (is_mixed || !Score::IS_PLAIN) score.apply(args, scores, place);
    if (!is_mixed) return;
    const auto visible = band_of<Side>(args, work).visible(place);
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) {
      if (visible.hides(i)) scores.value[i] = minus_infinity();
    }
  }

  template <class Scores, class Weights>
  DEVICE void thin(const Arguments& args, Weights& weights, const Place<Scores>& place) const {
    const auto keeps = [&](int i) { return dropout.keeps(args, place.query(i), place.key(i)); };
    UNROLL
    for (int i = 0; i < (Dropout::IS_ON ? Scores::COUNT : 0); i += 2) weights.keep_pair(i / 2, keeps(i), keeps(i + 1));
  }

 private:
  Score score;
  Dropout dropout;
};
