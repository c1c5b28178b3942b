// Checks the tensors of latent attention, and stores them as facts.
#include <inttypes.h>

#include "reader.h"

static fk_tensor past_bytes(fk_tensor tensor, int64_t bytes) {
  if (tensor.data) tensor.data = (char*)tensor.data + bytes;
  return tensor;
}

// Descriptors always see queries and keys in two parts, so whole ones are cut here. If V is all of K, the second parts
// have no channels, and stand where the first do.
fk_status fk_read_latent(const fk_args* args, int64_t* slots) {
  const fk_shape queries = fk_query_shape(slots, 1), keys = fk_key_shape(slots, 1);
  const int64_t channels = slots[FK_FACT_v_head_dim] < slots[FK_FACT_head_dim] ? slots[FK_FACT_v_head_dim] : 0;
  const int64_t key_bytes = (int64_t)fk_item_bytes(fk_given_or(slots[FK_FACT_k_dtype], slots[FK_FACT_dtype]));
  const bool is_q_whole = !args->q_v.data, is_k_whole = !fk_has_keys_in_parts(args, slots);
  const fk_tensor q_v = is_q_whole ? args->q : args->q_v, v = is_k_whole ? args->k : args->v;
  const fk_tensor q = is_q_whole || !channels ? past_bytes(q_v, 2 * channels) : args->q;
  const fk_tensor k = is_k_whole || !channels ? past_bytes(v, key_bytes * channels) : args->k;
  FK_TRY(fk_read_tensor(slots, FK_FACT_args_q, &q, queries, FK_READ));
  FK_TRY(fk_read_tensor(slots, FK_FACT_args_k, &k, keys, FK_READ));
  FK_TRY(fk_read_tensor(slots, FK_FACT_args_q_v, &q_v, queries, FK_READ));
  return fk_read_tensor(slots, FK_FACT_args_v, &v, keys, FK_READ);
}

static fk_status check_layout(const fk_args* args, int64_t head_dim) {
  if (args->tail_dim < 0 || args->tail_dim > 64 || args->tail_dim > head_dim || args->tail_dim % 16) {
    return FK_FAIL(FK_INVALID, "args.tail_dim is %" PRId64 "; it must be 0, 16, 32, 48 or 64, within the head size",
                   args->tail_dim);
  }
  if (args->scale_block < 16 || args->scale_block > 1024 || args->scale_block & (args->scale_block - 1)) {
    return FK_FAIL(FK_INVALID, "args.scale_block is %" PRId64 "; it must be a power of 2, from 16 to 1024",
                   args->scale_block);
  }
  if (args->scale_bytes == 1 || args->scale_bytes == 4) return FK_OK;
  return FK_FAIL(FK_INVALID, "args.scale_bytes is %" PRId64 "; it must be 4 for FP32, or 1 for UE8M0",
                 args->scale_bytes);
}

fk_status fk_read_scaled_rows(const fk_args* args, int64_t* slots) {
  if (args->q_descale.data || args->k_descale.data || args->v_descale.data || args->q_scales.data ||
      args->v_scales.data || args->tiled_scales) {
    return FK_FAIL(FK_INVALID, "scaled rows have only args.k_scales: no descale, and no other or tiled scales");
  }
  FK_TRY(check_layout(args, slots[FK_FACT_head_dim]));
  slots[FK_FACT_args_tail_dim] = args->tail_dim;
  slots[FK_FACT_args_scale_block] = args->scale_block;
  slots[FK_FACT_args_scale_bytes] = args->scale_bytes;
  const fk_access access = slots[FK_FACT_pass] == FK_PASS_APPEND ? FK_WRITTEN : FK_READ;
  if (args->tail_dim) FK_TRY(fk_read_tensor(slots, FK_FACT_args_k_tail, &args->k_tail, fk_key_shape(slots, 2), access));
  const fk_shape scales = fk_key_shape(slots, (size_t)args->scale_bytes);
  return fk_read_tensor(slots, FK_FACT_args_k_scales, &args->k_scales, scales, access);
}
