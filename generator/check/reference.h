// Attention for one query, written to be audited rather than to be fast.
#pragma once

#include "dtype.h"

typedef struct fk_row {
  int64_t keys, head_dim, v_head_dim;  // the keys that the query sees
  const float *q, *k, *v;              // [head_dim], [keys, head_dim] and [keys, v_head_dim]
  double scale;
} fk_row;

// In FP64. Writes O[v_head_dim] and returns the LSE. `weights` is scratch for one double a key.
double fk_reference_row(const fk_row* row, double* weights, double* o);

// As a plain implementation in the dtype would do it: products, scores, weights and O are each rounded.
// Its error sets the tolerance.
void fk_plain_row(const fk_row* row, fk_dtype dtype, double* weights, double* o);
