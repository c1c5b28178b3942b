#include "problem.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

// What a helper pass reads of a problem. Preparing a mask has no dtype or channels, so any will do.
static fk_problem helper_problem(const fk_problem* p) {
  fk_problem kept = {.size = p->size, .variant = p->variant, .device = p->device, .pass = p->pass};
  kept.heads = p->heads, kept.batch = p->batch, kept.q_len = p->q_len, kept.spare_sms = p->spare_sms;
  if (p->pass == FK_PASS_PREPARE_MASK) {
    kept.dtype = FK_DTYPE_FP16, kept.head_dim = 1, kept.kv_len = p->kv_len;
    kept.mask_block = p->mask_block ? p->mask_block : 1;
    return kept;
  }
  kept.dtype = p->dtype, kept.head_dim = p->head_dim, kept.v_head_dim = p->v_head_dim, kept.packed = p->packed;
  if (p->pass == FK_PASS_MERGE) kept.out_dtype = p->out_dtype;
  if (p->pass != FK_PASS_APPEND) return kept;
  kept.cached = 1, kept.kv_heads = p->kv_heads, kept.kv_len = p->kv_len;
  kept.k_dtype = p->k_dtype, kept.v_dtype = p->v_dtype, kept.latent = p->latent, kept.scaled_rows = p->scaled_rows;
  return kept;
}

// So that one problem has one spelling, a dtype that repeats its default becomes 0.
static void settle_dtypes(fk_problem* p) {
  const int64_t v_precision = fk_v_precision(p), v_dtype = fk_v_dtype(p);
  if (p->k_dtype == p->dtype) p->k_dtype = 0;
  if (p->precision == p->dtype) p->precision = 0;
  p->v_dtype = p->v_precision = 0;
  if (v_dtype != fk_v_dtype(p)) p->v_dtype = v_dtype;
  if (v_precision != fk_v_precision(p)) p->v_precision = v_precision;
  if (!p->out_dtype)
    p->out_dtype = !fk_is_narrow(p->dtype) ? p->dtype : fk_is_narrow(v_dtype) ? FK_DTYPE_BF16 : v_dtype;
}

static fk_status check_diagonal(fk_problem* p) {
  const bool has_diagonal = fk_reads_diagonal(p);
  if (!has_diagonal && p->causal_offset) {
    return FK_FAIL(FK_INVALID, "causal_offset is %" PRId64 ", but the mask is not causal", p->causal_offset);
  }
  if (!has_diagonal) p->diagonal = 0;
  if (p->mask != FK_MASK_WINDOW && (p->window_left || p->window_right)) {
    return FK_FAIL(FK_INVALID, "window_%s is set, but the mask is not a window", p->window_left ? "left" : "right");
  }
  int64_t width = 0;
  if (__builtin_add_overflow(p->window_left, p->window_right, &width) ? p->window_left > 0 : width >= 0) return FK_OK;
  return FK_FAIL(FK_INVALID,
                 "window_left is %" PRId64 " and window_right %" PRId64
                 "; that window holds no key. A side without a limit is None in Python and INT64_MAX in C",
                 p->window_left, p->window_right);
}

static fk_status check_layout(fk_problem* p) {
  if (!p->block_sparse) {
    for (int fact = FK_FACT_block_queries; fact <= FK_FACT_list_length; fact++) {
      if (*fk_problem_field(p, fact))
        return FK_FAIL(FK_INVALID, "%s is set, but block_sparse is off", fk_fact_name(fact));
    }
    return FK_OK;
  }
  if (!p->block_keys) p->block_keys = 128;
  if (!p->block_queries) p->block_queries = p->block_keys;
  if (!p->layout_heads) p->layout_heads = p->heads;
  if (p->block_queries % 64 || p->block_keys % 64) {
    return FK_FAIL(FK_UNSUPPORTED,
                   "a block has %" PRId64 " queries and %" PRId64 " keys; each must be a multiple of 64",
                   p->block_queries, p->block_keys);
  }
  if (p->heads % p->layout_heads == 0) return FK_OK;
  return FK_FAIL(FK_INVALID, "layout_heads is %" PRId64 "; it must divide heads, which is %" PRId64, p->layout_heads,
                 p->heads);
}

fk_status fk_problem_read(const fk_problem* given, fk_problem* problem) {
  const size_t least = offsetof(fk_problem, accumulate) + sizeof problem->accumulate;
  FK_TRY(fk_read_sized("problem", given, least, problem, sizeof *problem));
  if (fk_is_helper(problem->pass)) *problem = helper_problem(problem);
  if (problem->pass != FK_PASS_PREPARE_MASK) problem->mask_block = 0;
  settle_dtypes(problem);
  if (problem->scaled_rows) problem->latent = 1;
  if (problem->scaled_rows || problem->indices) problem->cached = 1;
  if (!problem->v_head_dim) problem->v_head_dim = problem->head_dim;
  if (!problem->kv_heads) problem->kv_heads = problem->heads;
#define X(field, kind, names) FK_TRY(fk_value_check(FK_FACT_##field, &problem->field));
  FK_PROBLEM_FACTS(X)
#undef X
  if (!problem->head_dim) return FK_FAIL(FK_INVALID, "head_dim is 0; it must be positive");
  if (!problem->heads) return FK_FAIL(FK_INVALID, "heads is 0; it must be positive");
  if (problem->heads % problem->kv_heads) {
    return FK_FAIL(FK_INVALID, "kv_heads is %" PRId64 "; it must divide heads, which is %" PRId64, problem->kv_heads,
                   problem->heads);
  }
  if (problem->accumulate && (problem->pass != FK_PASS_BACKWARD || problem->out_dtype != FK_DTYPE_FP32)) {
    return FK_FAIL(FK_INVALID, "accumulate is on; it needs the backward pass, with out_dtype fp32");
  }
  if (problem->latent && problem->v_head_dim > problem->head_dim) {
    return FK_FAIL(FK_INVALID, "v_head_dim is %" PRId64 "; a latent V is part of K, which has %" PRId64 " channels",
                   problem->v_head_dim, problem->head_dim);
  }
  if (problem->indices && problem->q_len > 1) {
    return FK_FAIL(FK_INVALID, "q_len is %" PRId64 "; with indices it is 1, and batch counts the queries",
                   problem->q_len);
  }
  FK_TRY(check_layout(problem));
  return check_diagonal(problem);
}

fk_status fk_facts_read(const fk_problem* given, fk_device* device, fk_facts* facts) {
  fk_problem problem;
  FK_TRY(fk_problem_read(given, &problem));
  FK_TRY(fk_device_open(problem.device, device));
  *facts = fk_facts_of(&problem, device);
  return FK_OK;
}

const char* fk_problem_text(const fk_facts* facts, char text[FK_PROBLEM_TEXT_BYTES]) {
  const fk_problem p = fk_problem_of(facts);
  *text = '\0';
  if (p.pass != FK_PASS_PREPARE_MASK) {
    snprintf(text, FK_PROBLEM_TEXT_BYTES, "%s, head size %" PRId64 "/%" PRId64 ", mask %s, ",
             fk_value_name(FK_FACT_dtype, p.dtype), p.head_dim, p.v_head_dim, fk_value_name(FK_FACT_mask, p.mask));
  }
  snprintf(text + strlen(text), FK_PROBLEM_TEXT_BYTES - strlen(text),
           "batch %" PRId64 ", %" PRId64 " queries, %" PRId64 " keys, heads %" PRId64 "/%" PRId64, p.batch, p.q_len,
           p.kv_len, p.heads, p.kv_heads);
  const char* const extras[] = {p.pass ? fk_value_name(FK_FACT_pass, p.pass) : NULL,
                                p.packed ? "packed" : NULL,
                                p.cached ? "cached" : NULL,
                                p.latent ? "latent" : NULL,
                                p.indices ? "indices" : NULL,
                                p.scaled_rows ? "scaled rows" : NULL,
                                p.holes ? "holes" : NULL,
                                p.positions ? "positions" : NULL,
                                p.tree ? "tree" : NULL,
                                p.soft_cap ? "soft cap" : NULL,
                                p.alibi ? "ALiBi" : NULL,
                                p.functions ? "functions" : NULL,
                                p.bias ? "bias" : NULL,
                                p.fp32_bias ? "FP32 bias" : NULL,
                                p.sinks ? "sinks" : NULL,
                                p.dropout ? "dropout" : NULL,
                                p.out_dtype != p.dtype && p.out_dtype == FK_DTYPE_FP32 ? "to fp32" : NULL};
  for (size_t i = 0; i < FK_COUNT(extras); i++) {
    if (extras[i]) snprintf(text + strlen(text), FK_PROBLEM_TEXT_BYTES - strlen(text), ", %s", extras[i]);
  }
  if (p.block_sparse) {
    snprintf(text + strlen(text), FK_PROBLEM_TEXT_BYTES - strlen(text), ", block sparse %" PRId64 "x%" PRId64,
             p.block_queries, p.block_keys);
  }
  for (int fact = FK_FACT_k_dtype; fact <= FK_FACT_v_precision; fact++) {
    if (!facts->value[fact]) continue;
    snprintf(text + strlen(text), FK_PROBLEM_TEXT_BYTES - strlen(text), ", %s %s", fk_fact_name(fact),
             fk_value_name(fact, facts->value[fact]));
  }
  return text;
}
