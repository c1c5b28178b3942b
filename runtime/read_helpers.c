// Checks the arguments of the helper passes (append, merge and prepare mask), and stores them as facts.
#include <inttypes.h>

#include "reader.h"

#define TENSOR(field, shape, access) fk_read_tensor(slots, FK_FACT_args_##field, &args->field, shape, access)

static fk_status read_rotary(const fk_args* args, int64_t* slots) {
  if (!args->rotary_cos != !args->rotary_sin) {
    return FK_FAIL(FK_INVALID, "args.rotary_%s is NULL, but not the other", args->rotary_cos ? "sin" : "cos");
  }
  if (!args->rotary_cos) return FK_OK;
  FK_TRY(fk_read_number(slots, FK_FACT_args_rotary_dtype, args->rotary_dtype, FK_DTYPE_FP16, FK_DTYPE_FP32));
  FK_TRY(fk_read_optional(slots, FK_FACT_args_rotary_cos, args->rotary_cos, fk_item_bytes(args->rotary_dtype)));
  FK_TRY(fk_read_optional(slots, FK_FACT_args_rotary_sin, args->rotary_sin, fk_item_bytes(args->rotary_dtype)));
  FK_TRY(fk_read_number(slots, FK_FACT_args_rotary_len, args->rotary_len, 1, INT32_MAX));
  FK_TRY(fk_read_number(slots, FK_FACT_args_rotary_dim, args->rotary_dim, 2, slots[FK_FACT_head_dim]));
  slots[FK_FACT_args_rotary_interleaved] = args->rotary_interleaved != 0;
  if (args->rotary_dim % 2 == 0) return FK_OK;
  return FK_FAIL(FK_INVALID, "args.rotary_dim is %" PRId64 "; it must be even", args->rotary_dim);
}

static fk_status read_append(const fk_args* args, int64_t* slots) {
  FK_TRY(fk_read_pointer(slots, FK_FACT_args_q_starts, args->q_starts, sizeof(int32_t), FK_FACT_packed, false));
  FK_TRY(fk_read_optional(slots, FK_FACT_args_slots, args->slots, sizeof(int32_t)));
  FK_TRY(fk_read_optional(slots, FK_FACT_args_new_positions, args->new_positions, sizeof(int32_t)));
  FK_TRY(fk_read_cache(args, slots));
  FK_TRY(read_rotary(args, slots));
  FK_TRY(fk_read_scales(args, slots));
  const int64_t k_dtype = fk_given_or(slots[FK_FACT_k_dtype], slots[FK_FACT_dtype]);
  fk_shape rows = fk_query_shape(slots, fk_item_bytes(slots[FK_FACT_dtype]));
  if (args->rotated_q.data) {
    FK_TRY(TENSOR(q, rows, FK_READ));
    FK_TRY(TENSOR(rotated_q, rows, FK_WRITTEN));
    if (!args->new_k.data && !args->new_v.data) return FK_OK;
  }
  rows.heads = slots[FK_FACT_kv_heads];
  FK_TRY(TENSOR(new_k, rows, FK_READ));
  FK_TRY(TENSOR(k, fk_key_shape(slots, fk_item_bytes(k_dtype)), FK_WRITTEN));
  if (slots[FK_FACT_latent] && !fk_has_keys_in_parts(args, slots)) return FK_OK;  // V is part of K
  FK_TRY(TENSOR(new_v, rows, FK_READ));
  return TENSOR(v, fk_key_shape(slots, fk_item_bytes(fk_given_or(slots[FK_FACT_v_dtype], k_dtype))), FK_WRITTEN);
}

static fk_status read_merge(const fk_args* args, int64_t* slots) {
  FK_TRY(TENSOR(o, fk_query_shape(slots, fk_item_bytes(slots[FK_FACT_out_dtype])), FK_WRITTEN));
  FK_TRY(TENSOR(lse, fk_query_shape(slots, sizeof(float)), FK_WRITTEN));
  FK_TRY(TENSOR(other_o, fk_query_shape(slots, fk_item_bytes(slots[FK_FACT_dtype])), FK_READ));
  return TENSOR(other_lse, fk_query_shape(slots, sizeof(float)), FK_READ);
}

fk_status fk_read_helper(const fk_args* args, int64_t* slots) {
  if (slots[FK_FACT_pass] == FK_PASS_APPEND) return read_append(args, slots);
  if (slots[FK_FACT_pass] == FK_PASS_MERGE) return read_merge(args, slots);
  return args->kv_len ? TENSOR(mask_source, fk_query_shape(slots, 1), FK_READ) : FK_OK;
}
