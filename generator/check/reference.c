// Computes attention and its gradients one score at a time, as the reference for checks.
#include "reference.h"

#include <math.h>

#include "facts.h"

static double position(const fk_problem* problem, int64_t q_len, int64_t kv_len, int64_t query) {
  const int64_t corner = problem->diagonal == FK_DIAGONAL_BOTTOM_RIGHT ? kv_len - q_len : 0;
  return (double)(query + corner) + (double)problem->causal_offset;
}

fk_range fk_keys_seen(const fk_problem* p, int64_t q_len, int64_t kv_len, int64_t query) {
  const double at = position(p, q_len, kv_len, query);
  const double first = p->mask == FK_MASK_WINDOW && !p->positions ? at - (double)p->window_left : 0;
  const bool has_last = fk_has_diagonal(p->mask) && !(p->positions && p->window_right);
  const double last = has_last ? at + (double)p->window_right : INFINITY;
  return (fk_range){(int64_t)fmax(0, fmin(first, (double)kv_len)), (int64_t)fmax(0, fmin(last + 1, (double)kv_len))};
}

// Returns the query's position minus the key's.
static double lead(const fk_head* head, int64_t query, int64_t key) {
  const fk_problem* p = head->problem;
  const double at = position(p, head->q_len, head->kv_len, query);
  if (!p->positions) return at - (double)key;
  const int64_t own_key = (int64_t)fmax(0, fmin((double)head->kv_start + at, (double)p->kv_len - 1));
  return (double)(fk_key_position(own_key) - fk_key_position(head->kv_start + key));
}

static fk_dual evaluate(const fk_head* head, int node, double score, int64_t query, int64_t key) {
  const double at = position(head->problem, head->q_len, head->kv_len, query);
  return fk_evaluate(head->graph, node,
                     (double[]){score, (double)head->sequence, (double)head->index, at, (double)key});
}

// Returns whether the query sees a key that lies within fk_keys_seen.
static bool is_visible(const fk_head* head, int64_t query, int64_t key) {
  const fk_problem* p = head->problem;
  if (p->positions && p->mask == FK_MASK_WINDOW) {
    const double ahead = lead(head, query, key);
    if (ahead > (double)p->window_left || (p->window_right && -ahead > (double)p->window_right)) return false;
  }
  if (p->tree && head->q_len <= 64) {
    const int64_t other_query = key - (int64_t)position(p, head->q_len, head->kv_len, 0);
    if (other_query >= 0 && other_query < 64 && !fk_tree_shows(query, other_query)) return false;
  }
  if (fk_is_custom(p->mask) && !fk_custom_shows(head->plane, query, key)) return false;
  if (p->block_sparse) {
    const int64_t plane = head->index / (p->heads / p->layout_heads), column = key / p->block_keys;
    if (!fk_layout_keeps(p, head->sequence, plane, query / p->block_queries, column)) return false;
    if (key % p->block_keys >= fk_block_length(p, column)) return false;
  }
  if (head->graph && head->graph->mask != FK_NO_NODE && evaluate(head, head->graph->mask, 0, query, key).value == 0) {
    return false;
  }
  return fk_key_is_valid(p, head->kv_entry, head->kv_start + key);
}

uint64_t fk_dropout_salt(uint64_t seed, int64_t sequence, int64_t head) {
  return fk_split_mix(seed, (uint64_t)sequence << 32 | (uint64_t)head);
}

// Returns 0 for a weight that is dropped, and otherwise 1 / (1 - dropout).
static double dropout_gain(const fk_head* head, int64_t query, int64_t key) {
  if (!head->problem->dropout) return 1;
  uint32_t left = (uint32_t)query ^ (uint32_t)(head->salt >> 32), right = (uint32_t)key;
  for (uint32_t round = 0, salt = (uint32_t)head->salt; round < 6; round++, salt += 0x9e3779b9) {
    const uint64_t product = left * UINT64_C(0xd256d193);
    left = (uint32_t)(product >> 32) ^ right ^ salt;
    right = (uint32_t)product;
  }
  return left >= (uint32_t)(head->dropout * 0x1p32) ? 1 / (1 - head->dropout) : 0;
}

static double stored(const fk_head* head, bool plain, double value) {
  return plain ? fk_dtype_round(fk_half_dtype(head->problem), value) : value;
}

static double dot(const float* a, const float* b, int64_t channels) {
  double sum = 0;
  for (int64_t c = 0; c < channels; c++) sum += (double)a[c] * b[c];
  return sum;
}

static void add_multiple(double* sums, double factor, const float* row, int64_t channels) {
  for (int64_t c = 0; c < channels; c++) sums[c] += factor * row[c];
}

// Returns the score after all score modifiers. `*derivative` receives the score's derivative with respect to q . k;
// `head->slope` is ALiBi's.
static double score_of(const fk_head* head, bool plain, int64_t query, int64_t key, double* derivative) {
  const fk_problem* p = head->problem;
  const double product = dot(head->q + query * p->head_dim, head->k + key * p->head_dim, p->head_dim);
  double score = stored(head, plain, head->scale * stored(head, plain, product));
  *derivative = head->scale;
  if (p->soft_cap) {
    const double capped = stored(head, plain, tanh(score / head->soft_cap));
    score = stored(head, plain, head->soft_cap * capped);
    *derivative *= 1 - capped * capped;
  }
  if (p->alibi) score = stored(head, plain, score - head->slope * fabs(lead(head, query, key)));
  if (head->graph && head->graph->score != FK_NO_NODE) {
    const fk_dual changed = evaluate(head, head->graph->score, score, query, key);
    score = stored(head, plain, changed.value), *derivative *= changed.derivative;
  }
  return p->bias ? stored(head, plain, score + fk_bias_of(head->plane, query, head->kv_start + key)) : score;
}

double fk_reference_row(const fk_head* head, bool plain, int64_t query, double* weights, double* o) {
  const fk_problem* p = head->problem;
  const fk_range keys = fk_keys_seen(p, head->q_len, head->kv_len, query);
  double maximum = p->sinks ? head->sink : -INFINITY, derivative = 0;
  for (int64_t j = keys.begin; j < keys.end; j++) {
    if (is_visible(head, query, j)) maximum = fmax(maximum, weights[j] = score_of(head, plain, query, j, &derivative));
  }
  double sum = p->sinks ? exp(head->sink - maximum) : 0;
  for (int64_t j = keys.begin; j < keys.end; j++) {
    if (is_visible(head, query, j)) sum += weights[j] = weights[j] == -INFINITY ? 0 : exp(weights[j] - maximum);
  }

  for (int64_t c = 0; c < p->v_head_dim; c++) o[c] = 0;
  for (int64_t j = keys.begin; j < keys.end; j++) {
    const bool visible = sum != 0 && is_visible(head, query, j);
    weights[j] = visible ? stored(head, plain, weights[j] / sum) * dropout_gain(head, query, j) : 0;
    if (visible) add_multiple(o, weights[j], head->v + j * p->v_head_dim, p->v_head_dim);
  }
  for (int64_t c = 0; c < p->v_head_dim; c++) o[c] = stored(head, plain, o[c]);
  return maximum + log(sum);
}

// Returns the gradient of q . k, and gives the weight with which the value entered O.
static double differentiate(const fk_head* head, bool plain, int64_t query, int64_t key, double* kept_weight) {
  const int64_t channels = head->problem->v_head_dim;
  double derivative = 0;
  const double score = score_of(head, plain, query, key, &derivative);
  const double exponent = score == -INFINITY ? score : score - head->lse[query];
  const double weight = stored(head, plain, exp(exponent > 0 ? 0 : exponent)), gain = dropout_gain(head, query, key);
  const double d_weight =
      gain * stored(head, plain, dot(head->d_o + query * channels, head->v + key * channels, channels));
  *kept_weight = gain > 0 ? weight * gain : 0;
  return stored(head, plain, weight * (d_weight - head->delta[query])) * derivative;
}

void fk_reference_query_gradient(const fk_head* head, bool plain, int64_t query, double* d_q) {
  const int64_t channels = head->problem->head_dim;
  const fk_range keys = fk_keys_seen(head->problem, head->q_len, head->kv_len, query);
  double weight = 0;
  for (int64_t key = keys.begin; key < keys.end; key++) {
    if (!is_visible(head, query, key)) continue;
    add_multiple(d_q, differentiate(head, plain, query, key, &weight), head->k + key * channels, channels);
  }
}

void fk_reference_key_gradients(const fk_head* head, bool plain, int64_t key, double* d_k, double* d_v) {
  const fk_problem* p = head->problem;
  for (int64_t query = 0; query < head->q_len; query++) {
    const fk_range keys = fk_keys_seen(p, head->q_len, head->kv_len, query);
    if (key < keys.begin || key >= keys.end || !is_visible(head, query, key)) continue;
    double weight = 0;
    add_multiple(d_k, differentiate(head, plain, query, key, &weight), head->q + query * p->head_dim, p->head_dim);
    add_multiple(d_v, weight, head->d_o + query * p->v_head_dim, p->v_head_dim);
  }
}
