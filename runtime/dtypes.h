// The sizes and scale blocks of the dtypes, and the dtype that each tensor has when a problem leaves it at 0.
#pragma once

#include <stdbool.h>

#include "flashkiln.h"

// A narrow dtype has 8 bits or fewer.
static inline bool fk_is_narrow(int64_t dtype) { return dtype >= FK_DTYPE_E4M3; }

static inline bool fk_is_integer(int64_t dtype) { return dtype == FK_DTYPE_INT8 || dtype == FK_DTYPE_INT4; }

static inline int fk_dtype_bits(int64_t dtype) {
  if (!fk_is_narrow(dtype)) return dtype == FK_DTYPE_FP32 ? 32 : 16;
  return dtype == FK_DTYPE_NVFP4 || dtype == FK_DTYPE_INT4 ? 4 : 8;
}

// Returns an element's size, rounded up to whole bytes, which is also its alignment.
static inline size_t fk_item_bytes(int64_t dtype) { return (size_t)(fk_dtype_bits(dtype) + 7) / 8; }

// Returns how many elements share one scale byte, or 0 if the dtype has no such blocks.
static inline int fk_scale_block(int64_t dtype) {
  return dtype == FK_DTYPE_MXFP8 ? 32 : dtype == FK_DTYPE_NVFP4 ? 16 : 0;
}

static inline bool fk_has_scales(int64_t dtype) { return fk_scale_block(dtype) || fk_is_integer(dtype); }

static inline int64_t fk_given_or(int64_t given, int64_t usual) { return given ? given : usual; }

static inline int64_t fk_usual_v_dtype(int64_t k_dtype) { return fk_is_integer(k_dtype) ? FK_DTYPE_BF16 : k_dtype; }

static inline int64_t fk_k_dtype(const fk_problem* p) { return fk_given_or(p->k_dtype, p->dtype); }
static inline int64_t fk_v_dtype(const fk_problem* p) {
  return fk_given_or(p->v_dtype, fk_usual_v_dtype(fk_k_dtype(p)));
}

// Returns the dtype that V is quantised to, or the problem's own dtype if V is not quantised.
static inline int64_t fk_v_precision(const fk_problem* p) {
  return fk_given_or(p->v_precision, p->precision && !fk_is_integer(p->precision) ? p->precision : p->dtype);
}
