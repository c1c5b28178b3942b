// Facts: the integers that a launch descriptor can name. They come from the problem, the device and the run.
#pragma once

#include "device.h"
#include "text.h"

// X(field, kind, names of its values). A variant serves a problem that sets an OPTION or a SWITCH only if its
// descriptor names that option, so a bundle never ignores an option that is younger than it.
#define FK_PROBLEM_FACTS(X)             \
  X(pass, SIZE, passes)                 \
  X(dtype, SIZE, dtypes)                \
  X(out_dtype, SIZE, dtypes)            \
  X(head_dim, SIZE, NULL)               \
  X(v_head_dim, SIZE, NULL)             \
  X(heads, SIZE, NULL)                  \
  X(kv_heads, SIZE, NULL)               \
  X(batch, SIZE, NULL)                  \
  X(q_len, SIZE, NULL)                  \
  X(kv_len, SIZE, NULL)                 \
  X(mask, OPTION, masks)                \
  X(diagonal, OPTION, diagonals)        \
  X(causal_offset, SIGNED_OPTION, NULL) \
  X(deterministic, SWITCH, NULL)        \
  X(batch_invariant, SWITCH, NULL)      \
  X(spare_sms, OPTION, NULL)            \
  X(workspace_limit, SIZE, NULL)        \
  X(window_left, SIGNED_OPTION, NULL)   \
  X(window_right, SIGNED_OPTION, NULL)  \
  X(packed, SWITCH, NULL)               \
  X(soft_cap, SWITCH, NULL)             \
  X(alibi, SWITCH, NULL)                \
  X(sinks, SWITCH, NULL)                \
  X(dropout, SWITCH, NULL)              \
  X(accumulate, SWITCH, NULL)

// The scale and the soft cap are an FP32's bits, and dropout is its chance times 2^32.
#define FK_RUN_FACTS(X) \
  X(batch)              \
  X(q_len) X(kv_len) X(scale) X(q_starts) X(kv_starts) X(soft_cap) X(sinks) X(dropout) X(dropout_seed) X(d_sinks)
#define FK_TENSORS(X) X(q) X(k) X(v) X(o) X(lse) X(slopes) X(d_o) X(d_lse) X(d_q) X(d_k) X(d_v)

// clang-format off
enum {
#define X(field, kind, names) FK_FACT_##field,
  FK_PROBLEM_FACTS(X)
#undef X
#define X(field) FK_FACT_device_##field,
  FK_DEVICE_FACTS(X)
#undef X
#define X(field) FK_FACT_args_##field,
  FK_RUN_FACTS(X)
#undef X
#define X(tensor) FK_FACT_##tensor, FK_FACT_##tensor##_batch, FK_FACT_##tensor##_token, FK_FACT_##tensor##_head,
  FK_TENSORS(X)
#undef X
  FK_FACT_COUNT,
  FK_PLAN_FACT_COUNT = FK_FACT_args_batch,  // those that are known before a run
};
// clang-format on

_Static_assert(FK_PLAN_FACT_COUNT <= 64, "sets of plan facts are 64-bit masks");

typedef struct fk_facts {
  int64_t value[FK_PLAN_FACT_COUNT];
  uint64_t options;     // the options that are on
  const char* variant;  // a name or tags to force, or NULL
} fk_facts;

// Checks a caller's problem, and fills in its defaults. Needs no driver.
fk_status fk_problem_read(const fk_problem* given, fk_problem* problem);

fk_facts fk_facts_of(const fk_problem* problem, const fk_device* device);

// Both of those, on the problem's device, which it opens.
fk_status fk_facts_read(const fk_problem* given, fk_device* device, fk_facts* facts);

// The problem that the facts came from, on device 0.
fk_problem fk_problem_of(const fk_facts* facts);

// Such as "bf16, head size 128/128, mask causal, batch 4, 4096 queries, 4096 keys, heads 32/8".
enum { FK_PROBLEM_TEXT_BYTES = 400 };
const char* fk_problem_text(const fk_facts* facts, char text[FK_PROBLEM_TEXT_BYTES]);

// The field that a fact comes from, or NULL if it is not the problem's.
int64_t* fk_problem_field(fk_problem* problem, int fact);

const char* fk_fact_name(int fact);
int fk_fact_find(const char* name, size_t length);  // or -1

// The name of a fact's value, such as "bf16", or NULL if it is a plain number.
const char* fk_value_name(int fact, int64_t value);

// Finds a named value of any fact.
bool fk_value_find(const char* name, size_t length, int64_t* value);

// Reads a value of a problem's field as a person wrote it: a number, or one of its usual names.
fk_status fk_value_read(int fact, fk_text text, int64_t* value);

// The value's name or its digits, which then lie in `text`.
const char* fk_value_text(int fact, int64_t value, char text[24]);
