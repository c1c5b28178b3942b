// Score stage: ALiBi. A score loses its head's slope times the distance from the query's position to the key.
#pragma once

#include "work.cuh"

class Alibi {
 public:
  Alibi() = default;
  DEVICE Alibi(const Arguments& args, const Work& work)
      : loss(*args.slopes.row(work.sequence.batch, 0, work.head)),
        shift(static_cast<float>(args.shift + work.sequence.corner(args))) {}

  template <class Where>
  DEVICE float apply(const Arguments& /*args*/, float score, const Where& place, int i, float& /*slope*/) const {
    return fmaf(-loss, fabsf(place.lead(i) + shift), score);
  }

 private:
  float loss, shift;
};
