// This file defines the narrow dtypes, those of 8 bits or fewer. A "code" is the bits of one element. Each dtype has:
//   BITS, BLOCK            the bits of a code; and how many codes share a byte of scale, or 0
//   pack(a, b, c, d)       four codes, rounded to nearest even and clamped to the finite range
//   unpack(codes, i)       the value of the i-th code of a word
//   scale(byte)            the value of a block's scale
//
// A GPU converts by its own instructions where HAS_FP8 or HAS_BLOCK_SCALE says so, and else in software. Both ways give
// the same bits.
#pragma once

#include "../ptx/math.cuh"
#include "../ptx/narrow.cuh"

template <int EXPONENT_BITS, int FRACTION_BITS, u32 LARGEST_CODE>
struct Minifloat {
  static constexpr int BITS = 1 + EXPONENT_BITS + FRACTION_BITS, BLOCK = 0;

  // Returns the representable magnitude nearest to |x|. The rounding is done by adding a power of 2 whose last place
  // equals the dtype's spacing at that magnitude.
  DEVICE static float round_size(float x) {
    const float size = fminf(fabsf(x), decode(LARGEST_CODE));
    const u32 exponent = max(bits_from_float(size) >> 23, u32{128 - BIAS});
    const float big = float_from_bits((exponent + DROPPED) << 23);
    return size + big - big;
  }

  DEVICE static u32 encode(float x) {
    const u32 code = bits_from_float(round_size(x) * float_from_bits(BIAS << 23)) >> DROPPED;
    return x != x ? SIGN - 1 : code | (bits_from_float(x) >> 31) * SIGN;
  }

  // Returns the value of a code, which must be finite.
  DEVICE static float decode(u32 code) {
    return float_from_bits((code & SIGN) << (32 - BITS) | (code & (SIGN - 1)) << DROPPED) *
           float_from_bits((254 - BIAS) << 23);
  }

  DEVICE static u32 encode_four(float a, float b, float c, float d) {
    return encode(a) | encode(b) << BITS | encode(c) << 2 * BITS | encode(d) << 3 * BITS;
  }

 private:
  static constexpr u32 SIGN = 1 << (BITS - 1), BIAS = (1 << (EXPONENT_BITS - 1)) - 1, DROPPED = 23 - FRACTION_BITS;
};

DEVICE float not_a_number() { return float_from_bits(0x7fffffff); }

struct E4m3 : Minifloat<4, 3, 0x7e> {
  static constexpr float LARGEST = 448.f;

  DEVICE static u32 pack(float a, float b, float c, float d) {
    if constexpr (HAS_FP8) return pack_four<E4m3>(a, b, c, d);
    return encode_four(a, b, c, d);
  }

  DEVICE static float unpack(u32 codes, int i) {
    if constexpr (HAS_FP8) return float_from_half(static_cast<u16>(halves_from_e4m3(codes, i / 2) >> i % 2 * 16));
    return (codes >> 8 * i & 0x7f) == 0x7f ? not_a_number() : decode(codes >> 8 * i);
  }
};

struct E5m2 : Minifloat<5, 2, 0x7b> {
  static constexpr float LARGEST = 57344.f;

  DEVICE static u32 pack(float a, float b, float c, float d) {
    if constexpr (HAS_FP8) return pack_four<E5m2>(a, b, c, d);
    return encode_four(a, b, c, d);
  }

  DEVICE static float unpack(u32 codes, int i) { return float_from_half(static_cast<u16>(codes >> 8 * i << 8)); }
};

struct Mxfp8 : E4m3 {
  static constexpr int BLOCK = 32;

  DEVICE static float scale(u32 byte) {
    return byte == 0xff ? not_a_number() : float_from_bits(max(byte << 23, 1u << 22));
  }
};

struct Nvfp4 : Minifloat<2, 1, 7> {
  static constexpr int BLOCK = 16;
  static constexpr float LARGEST = 6.f;

  DEVICE static u32 pack(float a, float b, float c, float d) {
    if constexpr (HAS_BLOCK_SCALE) return pack_four_e2m1(a, b, c, d);
    return encode_four(a, b, c, d);
  }

  DEVICE static float unpack(u32 codes, int i) { return decode(codes >> 4 * i); }
  DEVICE static float scale(u32 byte) { return E4m3::unpack(byte, 0); }
};

// Integers have no `unpack`, since their codes always go to the tensor cores as they are.
template <int WIDTH>
struct Integer {
  static constexpr int BITS = WIDTH, BLOCK = 0;

  DEVICE static u32 encode(float x) {
    constexpr float LIMIT = (1 << (BITS - 1)) - 1;
    return bits_from_float(fminf(fmaxf(x, -LIMIT), LIMIT) + 0x1.8p23f) & ((1 << BITS) - 1);
  }

  DEVICE static u32 pack(float a, float b, float c, float d) {
    return encode(a) | encode(b) << BITS | encode(c) << 2 * BITS | encode(d) << 3 * BITS;
  }
};

struct Int8 : Integer<8> {
  static constexpr float LARGEST = 127.f;
};

struct Int4 : Integer<4> {
  static constexpr float LARGEST = 7.5f;  // clamping this to 7 errs no more than rounding does
};

template <class A, class B>
constexpr bool IS_SAME = false;
template <class A>
constexpr bool IS_SAME<A, A> = true;

template <class Format>
constexpr bool IS_INTEGER = IS_SAME<Format, Int8> || IS_SAME<Format, Int4>;

// Returns codes 2i and 2i + 1 of a word of FP8 codes, as a pair of the 16-bit dtype Unpacked, which holds them exactly.
template <class Format, class Unpacked>
DEVICE u32 unpack_pair(u32 codes, int i) {
  if constexpr (HAS_FP8 && IS_SAME<Format, E4m3> && IS_SAME<Unpacked, Fp16>) return halves_from_e4m3(codes, i);
  if constexpr (!HAS_FP8 && IS_SAME<Format, E4m3> && (IS_SAME<Unpacked, Bf16> || IS_SAME<Unpacked, Fp16>)) {
    // A code's bits are moved into place, and a product then corrects the exponent's bias. Adding 1 to the magnitude of
    // a NaN carries into its sign, which is spread over the whole element.
    constexpr bool IS_BF16 = IS_SAME<Unpacked, Bf16>;
    const u32 placed =
        permute_bytes(codes, i ? 0xb3a2 : 0x9180) << (IS_BF16 ? 4 : 7) & (IS_BF16 ? 0x87f087f0 : 0xbf80bf80);
    const u32 nans = permute_bytes((codes & 0x7f7f7f7f) + 0x01010101, i ? 0xbbaa : 0x9988);
    return Unpacked::multiply(placed | nans, IS_BF16 ? 0x7b807b80 : 0x5c005c00);  // by 2^120, or by 2^8
  }
  return Unpacked::pack(Format::unpack(codes, 2 * i), Format::unpack(codes, 2 * i + 1));
}
