// The interfaces through which features change or hide one block's scores. Each feature is constructed from (args,
// work, place) before the block's GEMMs, so that its loads overlap them.
//
// A score modifier is like FlexAttention's score_mod: apply(args, score, i, derivative) returns value i's new score,
// and multiplies `derivative` by its derivative. A filter is like a mask_mod: hides(i) tests value i, and is_mixed()
// says, for the whole warp, whether any value needs the test.
#pragma once

#include "../work/work.cuh"

// Turns a product q.k into a score: the scale first, then each score modifier (`Modifiers`) in turn. `derivative` is
// multiplied by the modifiers' derivatives, which the backward needs.
template <class... Modifiers>
class ScoreOf : public Modifiers... {
 public:
  template <class Where>
  DEVICE ScoreOf(const Arguments& args, const Work& work, const Where& place)
      : Modifiers(args, work, place)..., scale(work.scale(args)) {}

  DEVICE float of(const Arguments& args, float product, int i, float& derivative) const {
    float score = multiply_rounded(product, scale);
    ((score = Modifiers::apply(args, score, i, derivative)), ...);
    return score;
  }

 private:
  float scale;
};

template <class Scores, class Test>
DEVICE void hide(Scores& scores, const Test& test) {
  UNROLL
  for (int i = 0; i < Scores::COUNT; i++) {
    if (test.hides(i)) scores.value[i] = minus_infinity();
  }
}

// A Sieve is all of a variant's filters together: it hides scores that the causal or window mask leaves visible. Hiding
// selects -inf rather than adding it, so that a NaN in a hidden key stays hidden.
template <class... Filters>
class SieveOf : Filters... {
 public:
  template <class Where>
  DEVICE SieveOf(const Arguments& args, const Work& work, const Where& place) : Filters(args, work, place)... {}

  DEVICE bool is_mixed() const { return (Filters::is_mixed() || ...); }
  DEVICE bool hides(int i) const { return (Filters::hides(i) || ...); }

  template <class Scores>
  DEVICE void apply(Scores& scores) const {
    ((Filters::is_mixed() ? hide(scores, static_cast<const Filters&>(*this)) : void()), ...);
  }
};

// A Restore corrects the accumulators of a quantised Q K', in steps (narrow/restore_*.cuh). Most variants need none.
template <class... Steps>
struct RestoreOf : Steps... {
  template <class Where>
  DEVICE RestoreOf(const Arguments& args, const Work& work, const Where& place) : Steps(args, work, place)... {}

  template <class Scores>
  DEVICE void apply(Scores& scores) const {
    (Steps::apply(scores), ...);
  }
};

// Stands in for features/dropout.cuh when dropout is off.
struct NoDropout {
  static constexpr bool IS_ON = false;

  DEVICE NoDropout(const Arguments& /*args*/, const Work& /*work*/, int /*head*/) {}
  DEVICE static float gain(const Arguments& /*args*/) { return 1.f; }
  DEVICE static bool keeps(const Arguments& /*args*/, int /*query*/, int /*key*/) { return true; }
};
