// Computes the error bounds for low precision from the roundings of the scores, the weights and the values.
#include "bound.h"

#include <math.h>

enum { WIDEST = 512, GROUP = 16 };

// Each error is at most its bound, with a standard deviation under 0.6 of that, so 3 bounds are five deviations.
static const double SPREAD = 3;

// Returns the error that quantising may cause in a standard normal value x, as a fraction of |x| + 1.
static double quantising_error(int64_t dtype) {
  return dtype == FK_DTYPE_NVFP4  ? 0.15
         : dtype == FK_DTYPE_INT4 ? 0.2
         : dtype == FK_DTYPE_E5M2 ? 0x1p-4
         : dtype == FK_DTYPE_INT8 ? 0.012
         : fk_is_narrow(dtype)    ? 0x1p-5
                                  : 0;
}

static bool is_fp8(int64_t dtype) { return dtype == FK_DTYPE_E4M3 || dtype == FK_DTYPE_E5M2; }

// FP8 tensor cores keep 14 bits in their accumulator. Quantising adds an independent error to each term, so those
// errors add as a root sum of squares, which is about `terms` / sqrt(head_dim).
double fk_score_bound(const fk_head* head, double terms) {
  const fk_problem* p = head->problem;
  const double of_sums = is_fp8(fk_given_or(p->precision, p->dtype)) ? 0x1p-12 * sqrt((double)p->head_dim) : 4e-6;
  return fabs(head->scale) * terms * (of_sums + 3 * quantising_error(p->precision) / sqrt((double)p->head_dim));
}

// Bounds the rounding of a softmax weight before P V. In E4M3 the largest weight is scaled to 256. In E2M1 the largest
// of each group of 16 is scaled to 6, or a little more since the scale is rounded. Otherwise weights have 16 bits.
static double weight_error(int64_t v_dtype, double weight, double group_most, double most) {
  if (v_dtype == FK_DTYPE_NVFP4) return fmin(weight, fmax(weight / 5, group_most / 22 + 0x1p-20 * most));
  return fk_is_narrow(v_dtype) ? fmin(weight, fmax(0x1p-4 * weight, 0x1p-18 * most)) : 0x1p-8 * weight;
}

void fk_output_bounds(const fk_head* head, int64_t query, const double* weights, const double* o, double score_bound,
                      bool has_random_values, double* bounds) {
  const fk_problem* p = head->problem;
  const fk_range keys = fk_keys_seen(p, head->q_len, head->kv_len, query);
  const int64_t v_dtype = fk_quantises(p) ? fk_v_precision(p) : fk_v_dtype(p);
  const double of_values = fk_quantises(p) ? quantising_error(v_dtype) : 0, of_scores = expm1(fmin(score_bound, 9));
  double most = 0, squares[WIDEST] = {0}, sums[WIDEST] = {0}, sizes[WIDEST] = {0};
  for (int64_t j = keys.begin; j < keys.end; j++) most = fmax(most, weights[j]);
  for (int64_t j = keys.begin; j < keys.end; j++) {
    double group_most = 0;
    for (int64_t i = j - j % GROUP; i < j - j % GROUP + GROUP; i++) {
      if (i >= keys.begin && i < keys.end) group_most = fmax(group_most, weights[i]);
    }
    const double rounding = weight_error(v_dtype, weights[j], group_most, most);
    for (int64_t c = 0; weights[j] > 0 && c < p->v_head_dim; c++) {
      const double v = head->v[j * p->v_head_dim + c];
      const double error =
          rounding * fabs(v) + weights[j] * (of_scores * fabs(v - o[c]) + 2 * of_values * (fabs(v) + 1));
      squares[c] += error * error, sums[c] += error, sizes[c] += weights[j] * fabs(v);
    }
  }
  for (int64_t c = 0; c < p->v_head_dim; c++) {
    const double truncation = is_fp8(v_dtype) ? 0x1p-8 * (has_random_values ? fabs(o[c]) + sizes[c] / 8 : sizes[c]) : 0;
    bounds[c] = (has_random_values ? fmin(sums[c], SPREAD * sqrt(squares[c])) : sums[c]) + truncation +
                1e-5 * sizes[c] + fk_dtype_rounding(fk_half_dtype(p), fabs(o[c]) + sums[c]);
  }
}
