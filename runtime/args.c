#include "args.h"

#include <float.h>
#include <inttypes.h>
#include <string.h>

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
  filled.slopes.head_stride = 1;
  filled.d_q = filled.q, filled.d_k = filled.k, filled.d_v = filled.v, filled.d_o = filled.o, filled.d_lse = filled.lse;
  memcpy(args, &filled, args->size < sizeof filled ? args->size : sizeof filled);
  return FK_OK;
}

static fk_status read_length(int64_t* slots, int fact, int bound, int64_t length) {
  slots[fact] = length;
  if (length >= 0 && length <= slots[bound]) return FK_OK;
  return FK_FAIL(FK_INVALID, "%s is %" PRId64 "; the plan holds for 0 to %" PRId64, fk_fact_name(fact), length,
                 slots[bound]);
}

// What no element depends on becomes 0: the stride of an axis of one, and everything about an empty tensor.
static fk_status read_tensor(int64_t* slots, int fact, const fk_tensor* tensor, int64_t tokens, int64_t heads,
                             bool written) {
  const int64_t extents[] = {slots[FK_FACT_packed] && fact != FK_FACT_slopes ? 1 : slots[FK_FACT_args_batch], tokens,
                             heads};
  const int64_t strides[] = {tensor->batch_stride, tensor->token_stride, tensor->head_stride};
  if (!extents[0] || !extents[1]) return FK_OK;
  if (!tensor->data) return FK_FAIL(FK_INVALID, "%s is NULL", fk_fact_name(fact));
  slots[fact] = (int64_t)(uintptr_t)tensor->data;
  for (int axis = 0; axis < 3; axis++) {
    if (extents[axis] == 1) continue;
    slots[fact + 1 + axis] = strides[axis];
    if (written && !strides[axis]) {
      return FK_FAIL(FK_INVALID, "%s is 0; results must not overlap", fk_fact_name(fact + 1 + axis));
    }
  }
  return FK_OK;
}

static fk_status check_aligned(int fact, const void* pointer, size_t bytes) {
  if ((uintptr_t)pointer % bytes == 0) return FK_OK;
  return FK_FAIL(FK_INVALID, "%s is %p; it must be a multiple of %zu bytes", fk_fact_name(fact), pointer, bytes);
}

static fk_status read_floats(int64_t* slots, int fact, const fk_tensor* tensor, int64_t tokens, bool written) {
  FK_TRY(check_aligned(fact, tensor->data, sizeof(float)));
  return read_tensor(slots, fact, tensor, tokens, slots[FK_FACT_heads], written);
}

static fk_status read_tensors(const fk_args* args, int64_t* slots) {
  const int64_t heads = slots[FK_FACT_heads], kv_heads = slots[FK_FACT_kv_heads];
  const bool forward = slots[FK_FACT_pass] == FK_PASS_FORWARD;
  FK_TRY(read_tensor(slots, FK_FACT_q, &args->q, args->q_len, heads, false));
  FK_TRY(read_tensor(slots, FK_FACT_k, &args->k, args->kv_len, kv_heads, false));
  FK_TRY(read_tensor(slots, FK_FACT_v, &args->v, args->kv_len, kv_heads, false));
  FK_TRY(read_tensor(slots, FK_FACT_o, &args->o, args->q_len, heads, forward));
  if (args->lse.data || !forward) FK_TRY(read_floats(slots, FK_FACT_lse, &args->lse, args->q_len, forward));
  if (forward) return FK_OK;
  FK_TRY(read_tensor(slots, FK_FACT_d_o, &args->d_o, args->q_len, heads, false));
  FK_TRY(read_tensor(slots, FK_FACT_d_q, &args->d_q, args->q_len, heads, true));
  FK_TRY(read_tensor(slots, FK_FACT_d_k, &args->d_k, args->kv_len, kv_heads, true));
  FK_TRY(read_tensor(slots, FK_FACT_d_v, &args->d_v, args->kv_len, kv_heads, true));
  return args->d_lse.data ? read_floats(slots, FK_FACT_d_lse, &args->d_lse, args->q_len, false) : FK_OK;
}

static int64_t bits_of(double value) {
  const union {
    float value;
    uint32_t bits;
  } narrow = {(float)value};
  return narrow.bits;
}

static fk_status refuse_unplanned(int fact, int feature) {
  return FK_FAIL(FK_INVALID, "%s is set, but the plan's problem has %s off", fk_fact_name(fact), fk_fact_name(feature));
}

static fk_status read_pointer(int64_t* slots, int fact, const void* pointer, size_t alignment, int feature) {
  slots[fact] = (int64_t)(uintptr_t)pointer;
  if (!pointer) return slots[feature] ? FK_FAIL(FK_INVALID, "%s is NULL", fk_fact_name(fact)) : FK_OK;
  return slots[feature] ? check_aligned(fact, pointer, alignment) : refuse_unplanned(fact, feature);
}

static fk_status read_features(const fk_args* args, int64_t* slots) {
  FK_TRY(read_pointer(slots, FK_FACT_args_q_starts, args->q_starts, sizeof(int32_t), FK_FACT_packed));
  FK_TRY(read_pointer(slots, FK_FACT_args_kv_starts, args->kv_starts, sizeof(int32_t), FK_FACT_packed));
  FK_TRY(read_pointer(slots, FK_FACT_args_sinks, args->sinks, sizeof(float), FK_FACT_sinks));
  if (args->d_sinks) FK_TRY(read_pointer(slots, FK_FACT_args_d_sinks, args->d_sinks, sizeof(float), FK_FACT_sinks));
  FK_TRY(read_pointer(slots, FK_FACT_args_dropout_seed, args->dropout_seed, sizeof(uint64_t), FK_FACT_dropout));
  if (slots[FK_FACT_alibi]) FK_TRY(read_floats(slots, FK_FACT_slopes, &args->slopes, 1, false));
  if (!slots[FK_FACT_alibi] && args->slopes.data) return refuse_unplanned(FK_FACT_slopes, FK_FACT_alibi);
  if (!slots[FK_FACT_soft_cap] && args->soft_cap != 0) return refuse_unplanned(FK_FACT_args_soft_cap, FK_FACT_soft_cap);
  if (!slots[FK_FACT_dropout] && args->dropout != 0) return refuse_unplanned(FK_FACT_args_dropout, FK_FACT_dropout);

  if (slots[FK_FACT_soft_cap] && !(args->soft_cap >= 1e-30 && args->soft_cap <= 1e30)) {
    return FK_FAIL(FK_INVALID, "args.soft_cap is %g; it must be positive, from 1e-30 to 1e30", args->soft_cap);
  }
  if (!(args->dropout >= 0 && args->dropout < 1)) {
    return FK_FAIL(FK_INVALID, "args.dropout is %g; it must be from 0 to below 1", args->dropout);
  }
  slots[FK_FACT_args_soft_cap] = bits_of(args->soft_cap);
  slots[FK_FACT_args_dropout] = (int64_t)(args->dropout * 0x1p32);
  return FK_OK;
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
  return FK_OK;
}

fk_status fk_args_read(const fk_plan* plan, const fk_args* given, fk_args* args, int64_t* slots) {
  FK_TRY(fk_read_sized("args", given, LEAST_ARGS_BYTES, args, sizeof *args));
  FK_TRY(read_length(slots, FK_FACT_args_batch, FK_FACT_batch, args->batch));
  FK_TRY(read_length(slots, FK_FACT_args_q_len, FK_FACT_q_len, args->q_len));
  FK_TRY(read_length(slots, FK_FACT_args_kv_len, FK_FACT_kv_len, args->kv_len));
  if (!(args->scale >= -FLT_MAX && args->scale <= FLT_MAX)) {
    return FK_FAIL(FK_INVALID, "args.scale is %g; it must be finite in FP32", args->scale);
  }
  slots[FK_FACT_args_scale] = bits_of(args->scale);
  FK_TRY(read_features(args, slots));
  FK_TRY(read_tensors(args, slots));
  return place_regions(plan, args, slots);
}
