// Judges a trial's results.
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "reference.h"
#include "trial.h"

#define WRONG(...) FK_FAIL(FK_DRIVER_FAILED, __VA_ARGS__)
#define ROW "batch %" PRId64 ", head %" PRId64 ", query %" PRId64

static const double MOST_PRODUCTS = 4e7;  // that the reference may spend on one trial
static const int64_t MOST_HEADS = 6;      // of those that are sampled

typedef struct comparison {
  const fk_trial* trial;
  const fk_problem* problem;
  float *q, *k, *v;
  double *weights, *exact, *plain;
  double error, plain_error, largest;
} comparison;

static const uint16_t* row_of(const fk_trial_buffer* buffer, const fk_tensor* tensor, int64_t batch, int64_t token,
                              int64_t head) {
  return (const uint16_t*)buffer->host + fk_trial_index(tensor, batch, token, head);
}

static void decode(const comparison* c, const uint16_t* from, int64_t count, float* to) {
  for (int64_t i = 0; i < count; i++) to[i] = (float)fk_dtype_decode((fk_dtype)c->problem->dtype, from[i]);
}

// The scores are FP32 sums, so the LSE's error follows the size of their terms.
static double lse_tolerance(const fk_row* row, double lse) {
  double terms = 0;
  for (int64_t j = 0; j < row->keys; j++) {
    double sum = 0;
    for (int64_t i = 0; i < row->head_dim; i++) sum += fabs((double)row->q[i] * row->k[j * row->head_dim + i]);
    terms = fmax(terms, sum);
  }
  return 2e-5 + 4e-6 * (fabs(lse) + fabs(row->scale) * terms);
}

static fk_status compare_row(comparison* c, int64_t batch, int64_t head, int64_t query) {
  const fk_trial* t = c->trial;
  const fk_problem* p = c->problem;
  decode(c, row_of(&t->q, &t->args.q, batch, query, head), p->head_dim, c->q);
  const fk_row row = {fk_keys_seen(p, query), p->head_dim, p->v_head_dim, c->q, c->k, c->v, t->args.scale};
  const double exact_lse = fk_reference_row(&row, c->weights, c->exact);
  fk_plain_row(&row, (fk_dtype)p->dtype, c->weights, c->plain);

  const double lse = ((const float*)t->lse.host)[fk_trial_index(&t->args.lse, batch, query, head)];
  const bool lse_agrees = isnan(exact_lse) ? isnan(lse)
                          : row.keys       ? fabs(lse - exact_lse) <= lse_tolerance(&row, exact_lse)
                                           : lse == -INFINITY;
  if (!lse_agrees) return WRONG("at " ROW " the LSE is %.9g, not %.9g", batch, head, query, lse, exact_lse);

  const uint16_t* o = row_of(&t->o, &t->args.o, batch, query, head);
  for (int64_t i = 0; i < p->v_head_dim; i++) {
    const double got = fk_dtype_decode((fk_dtype)p->dtype, o[i]), exact = c->exact[i];
    if (isnan(exact) ? !isnan(got) : !isfinite(got) || (!row.keys && got != 0)) {
      return WRONG("at " ROW ", channel %" PRId64 ", O is %g, not %g", batch, head, query, i, got, exact);
    }
    if (isnan(exact)) continue;
    c->error = fmax(c->error, fabs(got - exact));
    c->largest = fmax(c->largest, fabs(exact));
    if (isfinite(c->plain[i])) c->plain_error = fmax(c->plain_error, fabs(c->plain[i] - exact));
  }
  return FK_OK;
}

// The i-th of `taken` indices, spread from the first of `count` to the last.
static int64_t spread(int64_t i, int64_t taken, int64_t count) { return taken > 1 ? i * (count - 1) / (taken - 1) : 0; }

static fk_status compare_rows(comparison* c) {
  const fk_trial* t = c->trial;
  const fk_problem* p = c->problem;
  const double row_products = (double)((p->kv_len + 1) * (p->head_dim + p->v_head_dim));
  const int64_t rows = (int64_t)fmax(MOST_PRODUCTS / row_products, 2.0 * (double)MOST_HEADS);
  const int64_t all_heads = p->batch * p->heads;
  const int64_t heads = all_heads * p->q_len <= rows || all_heads < MOST_HEADS ? all_heads : MOST_HEADS;
  const int64_t queries = heads * p->q_len <= rows ? p->q_len : rows / heads;
  for (int64_t i = 0; i < heads; i++) {
    const int64_t batch = spread(i, heads, all_heads) / p->heads, head = spread(i, heads, all_heads) % p->heads;
    const int64_t kv_head = head / (p->heads / p->kv_heads);
    for (int64_t key = 0; key < p->kv_len; key++) {
      decode(c, row_of(&t->k, &t->args.k, batch, key, kv_head), p->head_dim, c->k + key * p->head_dim);
      decode(c, row_of(&t->v, &t->args.v, batch, key, kv_head), p->v_head_dim, c->v + key * p->v_head_dim);
    }
    for (int64_t j = 0; j < queries; j++) FK_TRY(compare_row(c, batch, head, spread(j, queries, p->q_len)));
  }
  return FK_OK;
}

// Kernels make NaNs with a clear sign bit, so an element that is all ones was never written.
static fk_status check_coverage(const char* name, const fk_trial* t, const fk_trial_buffer* buffer,
                                const fk_tensor* tensor, int64_t channels, size_t element_bytes) {
  const fk_problem* p = &t->setup.problem;
  const uint16_t* halves = buffer->host;
  const uint32_t* words = buffer->host;
  int64_t written = 0;
  for (size_t i = 0; i < buffer->bytes / element_bytes; i++)
    written += element_bytes == 2 ? halves[i] != 0xffff : ~words[i] != 0;
  for (int64_t row = 0; row < p->batch * p->q_len * p->heads; row++) {
    const int64_t batch = row / p->heads / p->q_len, query = row / p->heads % p->q_len, head = row % p->heads;
    const size_t first = fk_trial_index(tensor, batch, query, head);
    for (size_t i = first; i < first + (size_t)channels; i++, written--) {
      if (element_bytes == 2 ? halves[i] == 0xffff : ~words[i] == 0) {
        return WRONG("at " ROW " %s was not written", batch, head, query, name);
      }
    }
  }
  return written ? WRONG("%" PRId64 " elements outside %s were written", written, name) : FK_OK;
}

fk_status fk_trial_compare(const fk_trial* trial, fk_accuracy* accuracy) {
  const fk_problem* p = &trial->setup.problem;
  FK_TRY(check_coverage("O", trial, &trial->o, &trial->args.o, p->v_head_dim, sizeof(uint16_t)));
  FK_TRY(check_coverage("the LSE", trial, &trial->lse, &trial->args.lse, 1, sizeof(float)));
  for (size_t i = 0; i < trial->state.bytes; i++) {
    if (((const char*)trial->state.host)[i]) return WRONG("byte %zu of the state was not left zero", i);
  }

  float* inputs = malloc((size_t)((p->kv_len + 1) * (p->head_dim + p->v_head_dim)) * sizeof *inputs);
  double* results = malloc((size_t)(p->kv_len + 2 * p->v_head_dim) * sizeof *results);
  comparison c = {.trial = trial, .problem = p};
  fk_status status = inputs && results ? FK_OK : FK_NO_MEMORY();
  if (!status) {
    c.q = inputs, c.k = c.q + p->head_dim, c.v = c.k + p->kv_len * p->head_dim;
    c.exact = results, c.plain = c.exact + p->v_head_dim, c.weights = c.plain + p->v_head_dim;
    status = compare_rows(&c);
  }
  free(inputs);
  free(results);
  FK_TRY(status);
  *accuracy = (fk_accuracy){c.error, 2 * c.plain_error + fk_dtype_rounding((fk_dtype)p->dtype, c.largest)};
  if (accuracy->error <= accuracy->tolerance) return FK_OK;
  return WRONG("O is off by %.3g; twice a plain implementation's error, plus one rounding, is %.3g", accuracy->error,
               accuracy->tolerance);
}
