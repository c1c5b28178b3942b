// This file wraps conversions and mma.sync for the narrow dtypes, those of 8 bits or fewer. A "code" is the bits of one
// element. In a register, the first element has the lowest bits.
#pragma once

#include "base.cuh"

struct E4m3;
struct E5m2;
struct Mxfp8;
struct Nvfp4;
struct Int8;
struct Int4;

// Converts four floats to FP8, rounded to nearest and clamped to the finite range. The instruction exists from Ada on.
template <class Format>
DEVICE u32 pack_four(float a, float b, float c, float d);

#define PACK_FOUR(Format, type)                                                                      \
  template <>                                                                                        \
  DEVICE u32 pack_four<Format>(float a, float b, float c, float d) {                                 \
    u32 word;                                                                                        \
    asm("{ .reg .b16 low, high; cvt.rn.satfinite." type "x2.f32 low, %2, %1; cvt.rn.satfinite." type \
        "x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"                                            \
        : "=r"(word)                                                                                 \
        : "f"(a), "f"(b), "f"(c), "f"(d));                                                           \
    return word;                                                                                     \
  }

PACK_FOUR(E4m3, "e4m3")
PACK_FOUR(E5m2, "e5m2")

// Converts four floats to FP4 likewise, which fills 16 bits. A NaN becomes 6. Only GPUs with block-scaled MMA have the
// instruction.
DEVICE u32 pack_four_e2m1(float a, float b, float c, float d) {
  u16 codes;
  asm("{ .reg .b8 low, high; cvt.rn.satfinite.e2m1x2.f32 low, %2, %1; cvt.rn.satfinite.e2m1x2.f32 high, %4, %3; "
      "mov.b16 %0, {low, high}; }"
      : "=h"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
}

// Each four bits of `selector` give a byte of the result: the word's byte 0 to 3, or with 8 added, that byte's sign in
// every bit.
DEVICE u32 permute_bytes(u32 word, u32 selector) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(selector));
  return word;
}

// Converts a word's first two codes, or its last two, to a pair of FP16. The instruction exists from Ada on.
DEVICE u32 halves_from_e4m3(u32 codes, int which) {
  u16 twos[2];
  u32 pair;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(twos[0]), "=h"(twos[1]) : "r"(codes));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(twos[which]));
  return pair;
}

// `add` computes d[16, 8] += a[16, 32] b[32, 8], and for INT4 has a depth of 64. The accumulators of integer codes are
// integers, kept in the bits of the floats.
template <class A, class B>
struct MmaM16N8K32;

// ScaledMma is that MMA with block scales, and for NVFP4 a depth of 64. Lane 4g + t holds in `a_scales` the scales of
// row g + 8t, if t is below 2; and in `b_scales` those of column g, if t is `b_lane`. FP8 takes one byte of each word,
// and NVFP4 all four.
template <class A, class B>
struct ScaledMma;

#define OPERANDS "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}"
#define SUMS(mode, d) mode(d[0]), mode(d[1]), mode(d[2]), mode(d[3])
#define FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])

#define PLAIN_MMA(A, B, types)                                                                            \
  template <>                                                                                             \
  struct MmaM16N8K32<A, B> {                                                                              \
    DEVICE static void add(float* d, const u32* a, const u32* b) {                                        \
      asm("mma.sync.aligned.m16n8k32.row.col.f32." types ".f32 " OPERANDS ";" : SUMS("+f", d) : FACTORS); \
    }                                                                                                     \
  };

#define SCALED_MMA(A, B, form)                                                                                       \
  template <>                                                                                                        \
  struct ScaledMma<A, B> {                                                                                           \
    DEVICE static void add(float* d, const u32* a, const u32* b, u32 a_scales, u32 b_scales, u16 byte, u16 b_lane) { \
      asm("mma.sync.aligned." form " " OPERANDS ", %10, {%12, 0}, %11, {%12, %13};"                                  \
          : SUMS("+f", d)                                                                                            \
          : FACTORS, "r"(a_scales), "r"(b_scales), "h"(byte), "h"(b_lane));                                          \
    }                                                                                                                \
  };

#define SCALED_FP8(types) "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32." types ".f32.ue8m0"

PLAIN_MMA(E4m3, E4m3, "e4m3.e4m3")
PLAIN_MMA(E4m3, E5m2, "e4m3.e5m2")
PLAIN_MMA(E5m2, E5m2, "e5m2.e5m2")
SCALED_MMA(E4m3, E4m3, SCALED_FP8("e4m3.e4m3"))
SCALED_MMA(E4m3, E5m2, SCALED_FP8("e4m3.e5m2"))
SCALED_MMA(E5m2, E5m2, SCALED_FP8("e5m2.e5m2"))
SCALED_MMA(Mxfp8, Mxfp8, SCALED_FP8("e4m3.e4m3"))
SCALED_MMA(Nvfp4, Nvfp4, "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3")

// Turing's integer MMA computes d[8, 8] += a[8, 16] b[16, 8], and for INT4 has a depth of 32.
template <class Format>
DEVICE void mma_m8n8(float* d, u32 a, u32 b);

#define INTEGER_MMAS(Format, types, shape, turing_shape)                                                      \
  template <>                                                                                                 \
  struct MmaM16N8K32<Format, Format> {                                                                        \
    DEVICE static void add(float* d, const u32* a, const u32* b) {                                            \
      int* const sums = reinterpret_cast<int*>(d);                                                            \
      asm("mma.sync.aligned." shape ".row.col.s32." types ".s32 " OPERANDS ";" : SUMS("+r", sums) : FACTORS); \
    }                                                                                                         \
  };                                                                                                          \
  template <>                                                                                                 \
  DEVICE void mma_m8n8<Format>(float* d, u32 a, u32 b) {                                                      \
    int* const sums = reinterpret_cast<int*>(d);                                                              \
    asm("mma.sync.aligned." turing_shape ".row.col.s32." types ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};"         \
        : "+r"(sums[0]), "+r"(sums[1])                                                                        \
        : "r"(a), "r"(b));                                                                                    \
  }

INTEGER_MMAS(Int8, "s8.s8", "m16n8k32", "m8n8k16")
INTEGER_MMAS(Int4, "s4.s4", "m16n8k64", "m8n8k32")
