// The 16-bit dtypes on the host.
#pragma once

#include "flashkiln.h"

// Rounds to nearest even.
uint16_t fk_dtype_encode(fk_dtype dtype, double value);
double fk_dtype_decode(fk_dtype dtype, uint16_t bits);

static inline double fk_dtype_round(fk_dtype dtype, double value) {
  return fk_dtype_decode(dtype, fk_dtype_encode(dtype, value));
}

// The most that one rounding can change a value of this size.
double fk_dtype_rounding(fk_dtype dtype, double size);

double fk_dtype_largest(fk_dtype dtype);

static inline size_t fk_dtype_bytes(fk_dtype dtype) { return dtype == FK_DTYPE_FP32 ? 4 : 2; }
