// Checks the fields of fk_args, and stores them in `slots` as the run's facts. `slots` already holds the plan's facts.
#pragma once

#include "descriptor.h"

typedef enum fk_access { FK_READ, FK_WRITTEN } fk_access;

typedef struct fk_shape {
  int64_t batch, tokens, heads;
  size_t alignment;  // in bytes
} fk_shape;

// Stores a tensor's address and three strides. A value that no element depends on stays 0: the stride of an axis of
// length 1, and every fact of an empty tensor.
fk_status fk_read_tensor(int64_t* slots, int fact, const fk_tensor* tensor, fk_shape shape, fk_access access);

// These return the shape of a tensor with a row for each query, and that of K and V.
fk_shape fk_query_shape(const int64_t* slots, size_t alignment);
fk_shape fk_key_shape(const int64_t* slots, size_t alignment);

fk_status fk_read_number(int64_t* slots, int fact, int64_t value, int64_t least, int64_t most);
fk_status fk_read_optional(int64_t* slots, int fact, const void* pointer, size_t alignment);

// Stores a feature's pointer; `feature` is a fact of the problem. If the feature is off, the pointer must be NULL. If
// it is on, the pointer may be NULL only if `is_empty`.
fk_status fk_read_pointer(int64_t* slots, int fact, const void* pointer, size_t alignment, int feature, bool is_empty);

// Fails if the argument is set and its feature is off.
fk_status fk_check_planned(const int64_t* slots, int fact, bool is_set, int feature);

static inline int64_t fk_float_bits(double value) {
  const union {
    float value;
    uint32_t bits;
  } narrow = {(float)value};
  return narrow.bits;
}

// Returns whether a latent problem's keys lie in both v and k. Scaled rows are whole, however the queries come.
static inline bool fk_has_keys_in_parts(const fk_args* args, const int64_t* slots) {
  return args->q_v.data && !slots[FK_FACT_scaled_rows];
}

// ---- These read groups of fk_args, after the run's lengths. The shapes of K and V depend on fk_read_cache.

fk_status fk_read_cache(const fk_args* args, int64_t* slots);
fk_status fk_read_features(const fk_args* args, int64_t* slots);  // all of attention's features, including the cache
fk_status fk_read_scales(const fk_args* args, int64_t* slots);    // the scales and descales, for attention or an append
fk_status fk_read_latent(const fk_args* args, int64_t* slots);    // Q, K and V of a latent problem
fk_status fk_read_scaled_rows(const fk_args* args, int64_t* slots);
fk_status fk_read_inputs(const fk_descriptor* descriptor, const fk_args* args, int64_t* slots);
fk_status fk_read_helper(const fk_args* args, int64_t* slots);  // all the arguments of a helper pass
