// How far a kernel on narrow dtypes may be from the FP64 reference, as follows from what it rounds.
#pragma once

#include "reference.h"

static inline bool fk_quantises(const fk_problem* p) { return p->precision || p->v_precision; }

static inline bool fk_is_low_precision(const fk_problem* p) {
  return fk_quantises(p) || fk_is_narrow(fk_k_dtype(p)) || fk_is_narrow(fk_v_dtype(p));
}

// Of any score of a row. `terms` is the largest sum of the sizes of a score's terms.
double fk_score_bound(const fk_head* head, double terms);

// Writes a bound for each channel of the exact O. `weights` are those that fk_reference_row left. Errors that meet
// values of random sign add up as squares.
void fk_output_bounds(const fk_head* head, int64_t query, const double* weights, const double* o, double score_bound,
                      bool has_random_values, double* bounds);
