// The reference attention, for one head of one sequence. It is written to be easy to audit, not to be fast.
#pragma once

#include <stdbool.h>

#include "dtype.h"
#include "scene.h"

typedef struct fk_head {
  const fk_problem* problem;  // for its head sizes, mask and features
  int64_t q_len, kv_len;
  const float *q, *k, *v;  // [token, channel]
  double scale, soft_cap, slope, sink, dropout;
  uint64_t salt;  // this head's dropout key, from fk_dropout_salt

  // Only the gradients need these.
  const float* d_o;
  const double *lse, *delta;  // [query]; delta is dO . O - dLSE

  // These locate the head's holes, positions, custom mask and bias in the functions of scene.h.
  int64_t kv_entry, kv_start, plane;

  const fk_graph* graph;    // the user's functions, or NULL
  int64_t sequence, index;  // their arguments b and h
} fk_head;

// Each function below computes in FP64 if `plain` is false. If it is true, they round to the 16-bit dtype wherever a
// plain, unfused implementation would store a tensor. That implementation's error sets the tolerance.

// Writes O[v_head_dim] and the weights of the keys within fk_keys_seen, and returns the LSE.
double fk_reference_row(const fk_head* head, bool plain, int64_t query, double* weights, double* o);

// Each adds this head's contribution: to dQ[head_dim], or to dK[head_dim] and dV[v_head_dim].
void fk_reference_query_gradient(const fk_head* head, bool plain, int64_t query, double* d_q);
void fk_reference_key_gradients(const fk_head* head, bool plain, int64_t key, double* d_k, double* d_v);

// fk_keys_seen returns the range of keys that a causal or window mask leaves to a query, in a sequence of these
// lengths. Other features may hide keys within it.
typedef struct fk_range {
  int64_t begin, end;
} fk_range;

fk_range fk_keys_seen(const fk_problem* problem, int64_t q_len, int64_t kv_len, int64_t query);

uint64_t fk_dropout_salt(uint64_t seed, int64_t sequence, int64_t head);
