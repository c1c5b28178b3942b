// This file stands in for integer_scores.cuh where the softmax always gets finished scores.
#pragma once

#include "../ptx/base.cuh"

template <class Scores>
struct Pending {
  DEVICE static float number(float value) { return value; }
  DEVICE static float scale(int /*i*/) { return 1.f; }
};
