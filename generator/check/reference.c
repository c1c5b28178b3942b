#include "reference.h"

#include <math.h>

static double product(const fk_row* row, int64_t key) {
  double sum = 0;
  for (int64_t c = 0; c < row->head_dim; c++) sum += (double)row->q[c] * row->k[key * row->head_dim + c];
  return sum;
}

// Turns scores into weights, and returns their log-sum-exp.
static double softmax(double* scores, int64_t keys) {
  double maximum = -INFINITY, sum = 0;
  for (int64_t j = 0; j < keys; j++) maximum = fmax(maximum, scores[j]);
  for (int64_t j = 0; j < keys; j++) sum += scores[j] = exp(scores[j] - maximum);
  for (int64_t j = 0; j < keys; j++) scores[j] /= sum;
  return maximum + log(sum);
}

static void weigh_values(const fk_row* row, const double* weights, double* o) {
  for (int64_t c = 0; c < row->v_head_dim; c++) o[c] = 0;
  for (int64_t j = 0; j < row->keys; j++) {
    for (int64_t c = 0; c < row->v_head_dim; c++) o[c] += weights[j] * row->v[j * row->v_head_dim + c];
  }
}

double fk_reference_row(const fk_row* row, double* weights, double* o) {
  for (int64_t j = 0; j < row->keys; j++) weights[j] = row->scale * product(row, j);
  const double lse = softmax(weights, row->keys);
  weigh_values(row, weights, o);
  return lse;
}

void fk_plain_row(const fk_row* row, fk_dtype dtype, double* weights, double* o) {
  for (int64_t j = 0; j < row->keys; j++) {
    weights[j] = fk_dtype_round(dtype, row->scale * fk_dtype_round(dtype, product(row, j)));
  }
  softmax(weights, row->keys);
  for (int64_t j = 0; j < row->keys; j++) weights[j] = fk_dtype_round(dtype, weights[j]);
  weigh_values(row, weights, o);
  for (int64_t c = 0; c < row->v_head_dim; c++) o[c] = fk_dtype_round(dtype, o[c]);
}
