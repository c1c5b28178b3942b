#include "dtype.h"

#include <math.h>
#include <string.h>

static int fraction_bits(fk_dtype dtype) { return dtype == FK_DTYPE_FP16 ? 10 : 7; }
static int exponent_bias(fk_dtype dtype) { return dtype == FK_DTYPE_FP16 ? 15 : 127; }
static unsigned infinity_bits(fk_dtype dtype) { return 0x7fffU >> fraction_bits(dtype) << fraction_bits(dtype); }

// For the exponent of a normal double. The reference rounds every score, and ldexp is several times slower.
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
  const unsigned sign = signbit(value) ? 0x8000 : 0;
  if (isnan(value)) return 0x7fff;
  if (fabs(value) >= 0x1p128) return (uint16_t)(sign | infinity_bits(dtype));
  const int exponent = exponent_of(dtype, fabs(value));
  const unsigned steps = (unsigned)nearbyint(fabs(value) * power_of_two(fraction_bits(dtype) - exponent));
  // The leading bit of `steps` adds the last 1 to the exponent field, and a carry out of it adds another.
  const unsigned bits = ((unsigned)(exponent + exponent_bias(dtype) - 1) << fraction_bits(dtype)) + steps;
  return (uint16_t)(sign | (bits < infinity_bits(dtype) ? bits : infinity_bits(dtype)));
}

double fk_dtype_decode(fk_dtype dtype, uint16_t bits) {
  const unsigned magnitude = bits & 0x7fffU, one = 1U << fraction_bits(dtype);
  const int field = (int)(magnitude / one);
  double size = magnitude == infinity_bits(dtype) ? INFINITY : NAN;
  if (magnitude < infinity_bits(dtype)) {
    const double step = power_of_two((field ? field : 1) - exponent_bias(dtype) - fraction_bits(dtype));
    size = (magnitude % one + (field ? one : 0)) * step;
  }
  return bits & 0x8000 ? -size : size;
}

double fk_dtype_rounding(fk_dtype dtype, double size) {
  return fmax(size, power_of_two(1 - exponent_bias(dtype))) * power_of_two(-1 - fraction_bits(dtype));
}

double fk_dtype_largest(fk_dtype dtype) { return fk_dtype_decode(dtype, (uint16_t)(infinity_bits(dtype) - 1)); }
