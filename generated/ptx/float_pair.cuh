// This file has the FP32 arithmetic that takes one instruction on the GPUs with tensor memory: on two floats at once,
// and the maximum of three.
#pragma once

#include "base.cuh"

struct FloatPair {
  float low, high;
};

#define PAIRWISE(operation, operands) \
  "{ .reg .b64 a, b, c; mov.b64 a, {%0, %1}; mov.b64 b, {%2, %3}; " operands operation "; mov.b64 {%0, %1}, a; }"

DEVICE FloatPair operator+(FloatPair a, FloatPair b) {
  asm(PAIRWISE("add.rn.f32x2 a, a, b", "") : "+f"(a.low), "+f"(a.high) : "f"(b.low), "f"(b.high));
  return a;
}

DEVICE FloatPair operator*(FloatPair a, FloatPair b) {
  asm(PAIRWISE("mul.rn.f32x2 a, a, b", "") : "+f"(a.low), "+f"(a.high) : "f"(b.low), "f"(b.high));
  return a;
}

DEVICE FloatPair multiply_add(FloatPair a, FloatPair b, FloatPair c) {
  asm(PAIRWISE("fma.rn.f32x2 a, a, b, c", "mov.b64 c, {%4, %5}; ")
      : "+f"(a.low), "+f"(a.high)
      : "f"(b.low), "f"(b.high), "f"(c.low), "f"(c.high));
  return a;
}

// Like fmaxf, this ignores a NaN.
DEVICE float max_of_three(float a, float b, float c) {
  asm("max.f32 %0, %0, %1, %2;" : "+f"(a) : "f"(b), "f"(c));
  return a;
}

// Unlike fmaxf, this keeps a NaN.
DEVICE float max_or_nan(float x, float least) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(least));
  return x;
}
