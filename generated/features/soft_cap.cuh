// The soft-capping score modifier: cap * tanh(score / cap).
#pragma once

#include "../work/work.cuh"

class SoftCap {
 public:
  template <class Where>
  DEVICE SoftCap(const Arguments& args, const Work& /*work*/, const Where& /*place*/)
      : factor(2 * LOG2_E * fast_reciprocal(args.soft_cap)) {}  // a division is a call, which serialises wgmma

  // tanh comes from the exponential: tanh.approx is off by 2^-11, which the cap multiplies, and older GPUs lack it.
  // This form is still off by about 2^-23, which would swamp a score that is small beside the cap. Such a score is
  // kept as it is. At the threshold, both forms are off by about 2e-5 of the score, and elsewhere by less.
  DEVICE float apply(const Arguments& args, float score, int /*i*/, float& derivative) const {
    const float exponent = score * factor;
    const float one_less_tanh = fast_reciprocal(fmaf(fast_exp2(exponent), 0.5f, 0.5f));
    const float tanh = 1.f - one_less_tanh;
    derivative *= fmaf(-tanh, tanh, 1.f);
    return fabsf(exponent) < 2 * LOG2_E * LINEAR_BELOW ? score : fmaf(one_less_tanh, -args.soft_cap, args.soft_cap);
  }

 private:
  static constexpr float LINEAR_BELOW = 1.f / 128;  // the |score / cap| below which a score is kept as it is
  float factor;
};
