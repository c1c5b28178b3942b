// Fills in the defaults of fk_args, and reads a run's arguments into the slots of its plan.
#include "args.h"

#include <float.h>
#include <inttypes.h>
#include <string.h>

#include "reader.h"

// A caller that needs neither features nor gradients may end the struct before them.
static const size_t LEAST_ARGS_BYTES = offsetof(fk_args, lse) + sizeof(fk_tensor);

// Newton's method, because the runtime does not link libm.
static double inverse_square_root(double x) {
  double root = x;
  for (int i = 0; i < 64; i++) root = (root + x / root) / 2;
  return 1 / root;
}

static fk_tensor contiguous(int64_t tokens, int64_t heads, int64_t channels) {
  return (fk_tensor){NULL, tokens * heads * channels, heads * channels, channels};
}

// A layout and its counts are contiguous as [batch, head, block of queries, item], and the batch shares the lengths.
static void lay_out_blocks(const int64_t* fact, fk_args* args) {
  const int64_t rows = (args->q_len - 1) / fact[FK_FACT_block_queries] + 1, heads = fact[FK_FACT_layout_heads];
  const int64_t items = fk_given_or(fact[FK_FACT_list_length], (args->kv_len - 1) / fact[FK_FACT_block_keys] + 1);
  args->layout = (fk_tensor){NULL, heads * rows * items, items, rows * items};
  args->layout_counts = (fk_tensor){NULL, heads * rows, 1, rows};
}

fk_status fk_default_args(const fk_plan* plan, fk_args* args) {
  if (!plan) return FK_FAIL(FK_INVALID, "plan is NULL");
  fk_args filled;
  FK_TRY(fk_read_sized("args", args, LEAST_ARGS_BYTES, &filled, sizeof filled));
  const int64_t* fact = plan->slots;
  const int64_t q_len = fact[FK_FACT_q_len], kv_len = fact[FK_FACT_kv_len];
  filled = (fk_args){
      .size = args->size,
      .batch = fact[FK_FACT_batch],
      .q_len = q_len,
      .kv_len = kv_len,
      .scale = inverse_square_root((double)fact[FK_FACT_head_dim]),
      .q = contiguous(q_len, fact[FK_FACT_heads], fact[FK_FACT_head_dim]),
      .k = contiguous(kv_len, fact[FK_FACT_kv_heads], fact[FK_FACT_head_dim]),
      .v = contiguous(kv_len, fact[FK_FACT_kv_heads], fact[FK_FACT_v_head_dim]),
      .o = contiguous(q_len, fact[FK_FACT_heads], fact[FK_FACT_v_head_dim]),
      .lse = {.batch_stride = fact[FK_FACT_heads] * q_len, .token_stride = 1, .head_stride = q_len},
  };
  filled.slopes.head_stride = 1, filled.indices_stride = kv_len, filled.q_v = filled.o;
  filled.d_q = filled.q, filled.d_k = filled.k, filled.d_v = filled.v, filled.d_o = filled.o, filled.d_lse = filled.lse;
  filled.new_k = contiguous(q_len, fact[FK_FACT_kv_heads], fact[FK_FACT_head_dim]);
  filled.new_v = contiguous(q_len, fact[FK_FACT_kv_heads], fact[FK_FACT_v_head_dim]);
  filled.rotated_q = filled.q, filled.other_o = filled.o, filled.other_lse = filled.lse;
  if (fact[FK_FACT_block_sparse]) lay_out_blocks(fact, &filled);
  memcpy(args, &filled, args->size < sizeof filled ? args->size : sizeof filled);
  return FK_OK;
}

static fk_status read_length(int64_t* slots, int fact, int bound, int64_t length) {
  slots[fact] = length;
  if (length >= 0 && length <= slots[bound]) return FK_OK;
  return FK_FAIL(FK_INVALID, "%s is %" PRId64 "; the plan holds for 0 to %" PRId64, fk_fact_name(fact), length,
                 slots[bound]);
}

// Rows are not checked for alignment here, because each kernel's descriptor has its own rule.
static fk_status read_tensors(const fk_args* args, int64_t* slots) {
#define TENSOR(field, shape, access) FK_TRY(fk_read_tensor(slots, FK_FACT_args_##field, &args->field, shape, access))
  const fk_shape queries = fk_query_shape(slots, 1), keys = fk_key_shape(slots, 1);
  const fk_shape floats = fk_query_shape(slots, sizeof(float));
  const bool backward = slots[FK_FACT_pass] == FK_PASS_BACKWARD;
  if (slots[FK_FACT_latent]) {
    FK_TRY(fk_read_latent(args, slots));
  } else {
    FK_TRY(fk_check_planned(slots, FK_FACT_args_q_v, args->q_v.data, FK_FACT_latent));
    TENSOR(q, queries, FK_READ);
    TENSOR(k, keys, FK_READ);
    TENSOR(v, keys, FK_READ);
  }
  TENSOR(o, queries, backward ? FK_READ : FK_WRITTEN);
  if (args->lse.data || backward) TENSOR(lse, floats, backward ? FK_READ : FK_WRITTEN);
  if (!backward) return FK_OK;
  TENSOR(d_o, queries, FK_READ);
  TENSOR(d_q, queries, FK_WRITTEN);
  TENSOR(d_k, keys, FK_WRITTEN);
  TENSOR(d_v, keys, FK_WRITTEN);
  if (args->d_lse.data) TENSOR(d_lse, floats, FK_READ);
  return FK_OK;
#undef TENSOR
}

static fk_status read_attention(const fk_args* args, int64_t* slots) {
  if (!(args->scale >= -FLT_MAX && args->scale <= FLT_MAX)) {
    return FK_FAIL(FK_INVALID, "args.scale is %g; it must be finite in FP32", args->scale);
  }
  slots[FK_FACT_args_scale] = fk_float_bits(args->scale);
  FK_TRY(fk_read_features(args, slots));
  return read_tensors(args, slots);
}

static fk_status check_memory(const char* name, const void* memory, size_t bytes, size_t needed) {
  if (!needed) return FK_OK;
  if (!memory) return FK_FAIL(FK_INVALID, "args.%s is NULL; the plan needs %zu bytes", name, needed);
  if (bytes < needed) return FK_FAIL(FK_INVALID, "args.%s_bytes is %zu; the plan needs %zu", name, bytes, needed);
  if ((uintptr_t)memory % 16) return FK_FAIL(FK_INVALID, "args.%s is %p; it must be a multiple of 16", name, memory);
  return FK_OK;
}

static fk_status place_regions(const fk_plan* plan, const fk_args* args, int64_t* slots) {
  const size_t workspace = plan->layout.scratch_bytes + (args->state ? 0 : plan->layout.zeroed_bytes);
  FK_TRY(check_memory("workspace", args->workspace, args->workspace_bytes, workspace));
  if (args->state) FK_TRY(check_memory("state", args->state, args->state_bytes, plan->layout.zeroed_bytes));
  for (size_t i = 0; i < plan->descriptor->region_count; i++) {
    const fk_region* region = &plan->descriptor->regions[i];
    slots[region->address] += (int64_t)(uintptr_t)(region->zeroed ? fk_args_zeroed(plan, args) : args->workspace);
  }
  const size_t planned = fk_plan_workspace_bytes(plan) - plan->layout.scratch_bytes - plan->layout.zeroed_bytes;
  const bool has_more = args->workspace && (uintptr_t)args->workspace % 16 == 0 && args->workspace_bytes > workspace;
  const size_t given = has_more ? args->workspace_bytes - workspace : 0;
  slots[FK_FACT_args_spare] = (int64_t)((uintptr_t)args->workspace + workspace);
  slots[FK_FACT_args_spare_bytes] = (int64_t)(given < planned ? given : planned);
  return FK_OK;
}

fk_status fk_args_read(const fk_plan* plan, const fk_args* given, fk_args* args, int64_t* slots) {
  FK_TRY(fk_read_sized("args", given, LEAST_ARGS_BYTES, args, sizeof *args));
  FK_TRY(read_length(slots, FK_FACT_args_batch, FK_FACT_batch, args->batch));
  FK_TRY(read_length(slots, FK_FACT_args_q_len, FK_FACT_q_len, args->q_len));
  FK_TRY(
      read_length(slots, FK_FACT_args_kv_len, FK_FACT_kv_len, slots[FK_FACT_pass] == FK_PASS_MERGE ? 0 : args->kv_len));
  FK_TRY(fk_is_helper(slots[FK_FACT_pass]) ? fk_read_helper(args, slots) : read_attention(args, slots));
  if (!fk_is_helper(slots[FK_FACT_pass])) FK_TRY(fk_read_inputs(plan->descriptor, args, slots));
  return place_regions(plan, args, slots);
}
