// This file has single-instruction arithmetic, and conversions to the 16-bit dtypes.
#pragma once

#include "base.cuh"

constexpr float LOG2_E = 1.4426950408889634f;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
DEVICE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 bits_from_float(float x) { return __float_as_uint(x); }

DEVICE u16 half_from_float(float x) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
  return half;
}

DEVICE float float_from_half(u16 half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

// The compiler never fuses this multiplication with an addition into an FMA.
DEVICE float multiply_rounded(float a, float b) { return __fmul_rn(a, b); }

// Returns the largest of three floats by comparing their bits as integers, which is right if the largest is not
// negative. It takes one instruction from Hopper on.
DEVICE float max_as_integers(float a, float b, float c) {
  asm("{ .reg .b32 a, b, c; mov.b32 a, %0; mov.b32 b, %1; mov.b32 c, %2; max.s32 a, a, b; max.s32 a, a, c; "
      "mov.b32 %0, a; }"
      : "+f"(a)
      : "f"(b), "f"(c));
  return a;
}

// Converts the integer whose bits a float holds.
DEVICE float float_from_integer(float bits) { return static_cast<float>(__float_as_int(bits)); }

// Does that only if `is_integer`, in one predicated instruction.
DEVICE float float_from_integer_if(float bits, bool is_integer) {
  asm("{ .reg .pred p; .reg .b32 x; setp.ne.u32 p, %1, 0; mov.b32 x, %0; @p cvt.rn.f32.s32 x, x; mov.b32 %0, x; }"
      : "+f"(bits)
      : "r"(u32{is_integer}));
  return bits;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// `pack` rounds two floats to nearest; `pack_finite` also clamps them to the dtype's finite range. `multiply` takes
// two pairs.
struct Bf16 {
  DEVICE static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  DEVICE static u32 pack_finite(float low, float high) {
    u32 pair;
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  DEVICE static u32 multiply(u32 a, u32 b) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));  // Ampere has no plain product
    return a;
  }

  DEVICE static float round(float x) { return float_from_bits(pack(0.f, x)); }
};

struct Fp16 {
  DEVICE static u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  DEVICE static u32 pack_finite(float low, float high) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }

  DEVICE static u32 multiply(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  DEVICE static float round(float x) { return float_from_half(half_from_float(x)); }
};
