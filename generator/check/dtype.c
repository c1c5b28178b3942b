// Encodes and decodes the small floating-point formats and integers in software.
#include "dtype.h"

#include <math.h>
#include <string.h>

// clang-format off
static const struct {
  int fraction_bits, bias;
  unsigned largest, infinity;  // bit patterns; `infinity` is 0 if the dtype has none
} layouts[] = {
  [FK_DTYPE_FP16] = {10, 15, 0x7bff, 0x7c00}, [FK_DTYPE_BF16] = {7, 127, 0x7f7f, 0x7f80},
  [FK_DTYPE_E4M3] = {3, 7, 0x7e, 0},          [FK_DTYPE_MXFP8] = {3, 7, 0x7e, 0},
  [FK_DTYPE_E5M2] = {2, 15, 0x7b, 0x7c},      [FK_DTYPE_NVFP4] = {1, 1, 7, 0},
};
// clang-format on

static int fraction_bits(fk_dtype dtype) { return layouts[dtype].fraction_bits; }
static int exponent_bias(fk_dtype dtype) { return layouts[dtype].bias; }
static unsigned sign_bit(fk_dtype dtype) { return 1U << (fk_dtype_bits(dtype) - 1); }

// The exponent must be that of a normal double. ldexp is several times slower, and the reference rounds every score.
static double power_of_two(int exponent) {
  const uint64_t bits = (uint64_t)(exponent + 1023) << 52;
  double power = 0;
  memcpy(&power, &bits, sizeof power);
  return power;
}

// Subnormal values share the least exponent.
static int exponent_of(fk_dtype dtype, double size) {
  const int least = 1 - exponent_bias(dtype);
  return size == 0 || ilogb(size) < least ? least : ilogb(size);
}

uint16_t fk_dtype_encode(fk_dtype dtype, double value) {
  if (isnan(value)) return dtype == FK_DTYPE_NVFP4 || fk_is_integer(dtype) ? 0 : (uint16_t)(sign_bit(dtype) - 1);
  if (fk_is_integer(dtype)) {
    const double largest = sign_bit(dtype) - 1;
    return (uint16_t)(lrint(fmax(-largest, fmin(value, largest))) & (2 * sign_bit(dtype) - 1));
  }
  const unsigned sign = signbit(value) ? sign_bit(dtype) : 0;
  const unsigned most = fk_is_narrow(dtype) ? layouts[dtype].largest : layouts[dtype].infinity;
  if (fabs(value) >= 0x1p128) return (uint16_t)(sign | most);
  const int exponent = exponent_of(dtype, fabs(value));
  const unsigned steps = (unsigned)nearbyint(fabs(value) * power_of_two(fraction_bits(dtype) - exponent));
  // The leading bit of `steps` adds the last 1 to the exponent field, and a carry out of it adds another.
  const unsigned bits = ((unsigned)(exponent + exponent_bias(dtype) - 1) << fraction_bits(dtype)) + steps;
  return (uint16_t)(sign | (bits < most ? bits : most));
}

double fk_dtype_decode(fk_dtype dtype, uint16_t bits) {
  if (fk_is_integer(dtype)) return (double)(bits & (sign_bit(dtype) - 1)) - (double)(bits & sign_bit(dtype));
  const unsigned magnitude = bits & (sign_bit(dtype) - 1), one = 1U << fraction_bits(dtype);
  const int field = (int)(magnitude >> fraction_bits(dtype));
  double size = magnitude == layouts[dtype].infinity ? INFINITY : NAN;
  if (magnitude <= layouts[dtype].largest) {
    const double step = power_of_two((field ? field : 1) - exponent_bias(dtype) - fraction_bits(dtype));
    size = ((magnitude & (one - 1)) + (field ? one : 0)) * step;
  }
  return bits & sign_bit(dtype) ? -size : size;
}

double fk_dtype_rounding(fk_dtype dtype, double size) {
  return fmax(size, power_of_two(1 - exponent_bias(dtype))) * power_of_two(-1 - fraction_bits(dtype));
}

double fk_dtype_largest(fk_dtype dtype) {
  return fk_is_integer(dtype) ? sign_bit(dtype) - 1 : fk_dtype_decode(dtype, (uint16_t)layouts[dtype].largest);
}
