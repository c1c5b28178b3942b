// Turns the fields of fk_args into a run's facts, and checks them on the way. `slots` holds the plan's facts already.
#pragma once

#include "facts.h"

typedef enum fk_access { FK_READ, FK_WRITTEN } fk_access;

typedef struct fk_shape {
  int64_t batch, tokens, heads;
  size_t alignment;  // in bytes
} fk_shape;

// What no element depends on becomes 0: the stride of an axis of one, and everything about an empty tensor.
fk_status fk_read_tensor(int64_t* slots, int fact, const fk_tensor* tensor, fk_shape shape, fk_access access);

// Of a tensor with a row for each query, and of K and V.
fk_shape fk_query_shape(const int64_t* slots, size_t alignment);
fk_shape fk_key_shape(const int64_t* slots, size_t alignment);

fk_status fk_read_number(int64_t* slots, int fact, int64_t value, int64_t least, int64_t most);
fk_status fk_read_optional(int64_t* slots, int fact, const void* pointer, size_t alignment);

// The pointer must be NULL if `feature`, a fact of the problem, is off; and else only if it points to nothing.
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

// ---- The parts of fk_args, once the run's lengths are read. K and V depend on the cache.

fk_status fk_read_cache(const fk_args* args, int64_t* slots);
fk_status fk_read_features(const fk_args* args, int64_t* slots);  // of attention, with the cache
fk_status fk_read_scales(const fk_args* args, int64_t* slots);    // and descales, of attention or appending
fk_status fk_read_helper(const fk_args* args, int64_t* slots);    // all that a helper pass takes
