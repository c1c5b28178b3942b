// Facts: the integers that a launch descriptor can name. They come from the problem, the device and the run.
#pragma once

#include "device.h"
#include "dtypes.h"
#include "text.h"

// Each entry is X(field, kind, names of its values). A problem that sets an OPTION or a SWITCH fits a variant only if
// the descriptor names that field, so an old bundle never silently ignores an option that was added later.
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
  X(accumulate, SWITCH, NULL)           \
  X(cached, SWITCH, NULL)               \
  X(holes, SWITCH, NULL)                \
  X(positions, SWITCH, NULL)            \
  X(tree, SWITCH, NULL)                 \
  X(bias, SWITCH, NULL)                 \
  X(fp32_bias, SWITCH, NULL)            \
  X(mask_block, OPTION, NULL)           \
  X(k_dtype, OPTION, other_dtypes)      \
  X(v_dtype, OPTION, other_dtypes)      \
  X(precision, OPTION, other_dtypes)    \
  X(v_precision, OPTION, other_dtypes)  \
  X(latent, SWITCH, NULL)               \
  X(indices, SWITCH, NULL)              \
  X(scaled_rows, SWITCH, NULL)          \
  X(functions, OPTION, NULL)            \
  X(block_sparse, SWITCH, NULL)         \
  X(block_queries, OPTION, NULL)        \
  X(block_keys, OPTION, NULL)           \
  X(layout_heads, OPTION, NULL)         \
  X(list_length, OPTION, NULL)

// As facts, `scale` and `soft_cap` are the bits of an FP32, and `dropout` is the probability times 2^32.
// clang-format off
#define FK_RUN_FACTS(X)                                                                                             \
  X(batch) X(q_len) X(kv_len) X(scale) X(q_starts) X(kv_starts) X(soft_cap) X(sinks) X(dropout) X(dropout_seed)     \
  X(d_sinks) X(kv_lengths) X(kv_added) X(left_pads) X(page_table) X(page_table_stride) X(page_size) X(pages)        \
  X(errors) X(valid_keys) X(valid_keys_stride) X(positions) X(positions_stride) X(tree) X(tree_stride) X(mask)      \
  X(mask_bytes) X(mask_batch) X(mask_heads) X(slots) X(new_positions) X(rotary_cos) X(rotary_sin) X(rotary_dtype)   \
  X(rotary_len) X(rotary_dim) X(rotary_interleaved) X(tiled_scales) X(indices) X(indices_stride) X(tail_dim)        \
  X(scale_block) X(scale_bytes) X(block_lengths) X(block_lengths_stride) X(spare) X(spare_bytes)
#define FK_TENSORS(X)                                                                                               \
  X(q) X(k) X(v) X(o) X(lse) X(slopes) X(d_o) X(d_lse) X(d_q) X(d_k) X(d_v) X(bias) X(d_bias) X(mask_source)        \
  X(new_k) X(new_v) X(rotated_q) X(other_o) X(other_lse) X(q_descale) X(k_descale) X(v_descale) X(q_scales)     \
  X(k_scales) X(v_scales) X(q_v) X(k_tail) X(layout) X(layout_counts)

enum {
#define X(field, kind, names) FK_FACT_##field,
  FK_PROBLEM_FACTS(X)
#undef X
#define X(field) FK_FACT_device_##field,
  FK_DEVICE_FACTS(X)
#undef X
  FK_FACT_few_queries,  // in a plan of a forward and a decode, the most queries of a sequence that decode takes; else 0
  FK_FACT_exact_sizes,  // This field of fk_problem changes only the workspace, so tables have no column for it.
#define X(field) FK_FACT_args_##field,
  FK_RUN_FACTS(X)
#undef X
#define X(name) FK_FACT_args_##name, FK_FACT_##name##_batch, FK_FACT_##name##_token, FK_FACT_##name##_head,
  FK_TENSORS(X)
#undef X
  FK_FACT_COUNT,
  FK_PLAN_FACT_COUNT = FK_FACT_args_batch,  // the facts before this one are known at plan time
};
// clang-format on

_Static_assert(FK_PLAN_FACT_COUNT <= 64, "sets of plan facts are 64-bit masks");

typedef struct fk_facts {
  int64_t value[FK_PLAN_FACT_COUNT];
  uint64_t options;     // the bit set of the options that are on
  const char* variant;  // a name or tags to force, or NULL
  const char* graph;    // the text of the functions, which only the generator needs, or NULL
} fk_facts;

static inline bool fk_is_helper(int64_t pass) { return pass >= FK_PASS_APPEND; }
static inline bool fk_is_custom(int64_t mask) { return mask == FK_MASK_CUSTOM || mask == FK_MASK_CUSTOM_CAUSAL; }
static inline bool fk_has_diagonal(int64_t mask) { return mask != FK_MASK_NONE && mask != FK_MASK_CUSTOM; }

// Returns whether anything in the problem reads the position that the diagonal gives a query.
static inline bool fk_reads_diagonal(const fk_problem* p) {
  return fk_has_diagonal(p->mask) || p->alibi || p->functions;
}

// Checks the value of one of a problem's fields, and normalises a switch to 0 or 1.
fk_status fk_value_check(int fact, int64_t* value);

fk_facts fk_facts_of(const fk_problem* problem, const fk_device* device);

// Rebuilds the problem that the facts came from, with `device` set to 0.
fk_problem fk_problem_of(const fk_facts* facts);

// Returns the problem's field that a fact comes from, or NULL if the fact comes from elsewhere.
int64_t* fk_problem_field(fk_problem* problem, int fact);

const char* fk_fact_name(int fact);
int fk_fact_find(const char* name, size_t length);  // returns -1 if no fact has that name

// Returns the name of a fact's value, such as "bf16", or NULL if the value is a plain number.
const char* fk_value_name(int fact, int64_t value);

// Looks up a value's name, such as "bf16", among the names of all facts' values.
bool fk_value_find(const char* name, size_t length, int64_t* value);

// Reads a value of a problem's field as a person wrote it: a number, or one of its usual names.
fk_status fk_value_read(int fact, fk_text text, int64_t* value);

// Returns the value's name, or else its digits, which it writes into `text`.
const char* fk_value_text(int fact, int64_t value, char text[24]);
