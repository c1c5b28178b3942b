// What the runtime knows of dtypes, and which one each tensor has where a problem leaves that out.
#pragma once

#include <stdbool.h>

#include "flashkiln.h"

static inline bool fk_is_narrow(int64_t dtype) { return dtype >= FK_DTYPE_E4M3; }

static inline int fk_dtype_bits(int64_t dtype) {
  return dtype == FK_DTYPE_FP32 ? 32 : !fk_is_narrow(dtype) ? 16 : dtype == FK_DTYPE_NVFP4 ? 4 : 8;
}

// An element's alignment.
static inline size_t fk_item_bytes(int64_t dtype) { return (size_t)(fk_dtype_bits(dtype) + 7) / 8; }

// The elements that share a byte of scale, or 0.
static inline int fk_scale_block(int64_t dtype) {
  return dtype == FK_DTYPE_MXFP8 ? 32 : dtype == FK_DTYPE_NVFP4 ? 16 : 0;
}

static inline bool fk_has_scales(int64_t dtype) { return fk_scale_block(dtype) || dtype == FK_DTYPE_INT8; }

static inline int64_t fk_given_or(int64_t given, int64_t usual) { return given ? given : usual; }

static inline int64_t fk_usual_v_dtype(int64_t k_dtype) { return k_dtype == FK_DTYPE_INT8 ? FK_DTYPE_BF16 : k_dtype; }

static inline int64_t fk_k_dtype(const fk_problem* p) { return fk_given_or(p->k_dtype, p->dtype); }
static inline int64_t fk_v_dtype(const fk_problem* p) {
  return fk_given_or(p->v_dtype, fk_usual_v_dtype(fk_k_dtype(p)));
}

// What V is quantised to; the dtype if it is not.
static inline int64_t fk_v_precision(const fk_problem* p) {
  return fk_given_or(p->v_precision, p->precision && p->precision != FK_DTYPE_INT8 ? p->precision : p->dtype);
}
