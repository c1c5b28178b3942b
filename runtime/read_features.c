// Checks the arguments of attention's features, and stores them as facts.
#include <inttypes.h>

#include "reader.h"

#define POINTER(field, feature, is_empty) \
  fk_read_pointer(slots, FK_FACT_args_##field, args->field, sizeof *args->field, FK_FACT_##feature, is_empty)
#define OPTIONAL(field, feature) POINTER(field, feature, true)

fk_status fk_read_cache(const fk_args* args, int64_t* slots) {
  FK_TRY(OPTIONAL(kv_lengths, cached));
  FK_TRY(OPTIONAL(left_pads, cached));
  FK_TRY(OPTIONAL(page_table, cached));
  if (!slots[FK_FACT_cached]) return fk_check_planned(slots, FK_FACT_args_kv_added, args->kv_added, FK_FACT_cached);
  FK_TRY(OPTIONAL(errors, cached));
  FK_TRY(fk_read_number(slots, FK_FACT_args_kv_added, args->kv_added, INT32_MIN, INT32_MAX));
  slots[FK_FACT_args_pages] = args->batch, slots[FK_FACT_args_page_size] = args->kv_len;
  const bool slots_name_pages = slots[FK_FACT_args_slots] && args->pages && args->page_size;
  if (!args->page_table && !slots_name_pages && !slots[FK_FACT_indices]) return FK_OK;
  FK_TRY(fk_read_number(slots, FK_FACT_args_pages, args->pages, 0, INT32_MAX));
  FK_TRY(fk_read_number(slots, FK_FACT_args_page_size, args->page_size, !slots[FK_FACT_indices], INT32_MAX));
  if (!args->page_table) return FK_OK;
  const int64_t columns = args->batch > 1 ? (args->kv_len + args->page_size - 1) / args->page_size : 0;
  return fk_read_number(slots, FK_FACT_args_page_table_stride, args->page_table_stride, columns, INT32_MAX);
}

static fk_status read_batch(const fk_args* args, int64_t* slots) {
  FK_TRY(POINTER(q_starts, packed, false));
  if (slots[FK_FACT_cached] && args->kv_starts) {
    return FK_FAIL(FK_INVALID, "args.kv_starts is set, but a cache takes args.kv_lengths");
  }
  FK_TRY(POINTER(kv_starts, packed, slots[FK_FACT_cached]));
  return fk_read_cache(args, slots);
}

static fk_status read_indices(const fk_args* args, int64_t* slots, bool has_scores) {
  FK_TRY(POINTER(indices, indices, !has_scores));
  if (!slots[FK_FACT_indices]) return FK_OK;
  if (args->page_table) return FK_FAIL(FK_INVALID, "args.page_table is set, but args.indices name their own pages");
  if (!args->kv_lengths && !args->kv_added) slots[FK_FACT_args_kv_added] = args->kv_len;
  return fk_read_number(slots, FK_FACT_args_indices_stride, args->indices_stride, 0, INT32_MAX);
}

static fk_status read_custom_mask(const fk_args* args, int64_t* slots, bool has_scores) {
  if (!fk_is_custom(slots[FK_FACT_mask])) {
    return args->mask ? FK_FAIL(FK_INVALID, "args.mask is set, but the plan's mask is not custom") : FK_OK;
  }
  if (!has_scores) return FK_OK;
  FK_TRY(fk_read_pointer(slots, FK_FACT_args_mask, args->mask, 16, FK_FACT_mask, false));
  if (args->mask_batch != 1 && args->mask_batch != args->batch) {
    return FK_FAIL(FK_INVALID, "args.mask_batch is %" PRId64 "; it must be 1 or the batch, %" PRId64, args->mask_batch,
                   args->batch);
  }
  if (args->mask_heads < 1 || slots[FK_FACT_heads] % args->mask_heads) {
    return FK_FAIL(FK_INVALID, "args.mask_heads is %" PRId64 "; it must divide heads, which is %" PRId64,
                   args->mask_heads, slots[FK_FACT_heads]);
  }
  slots[FK_FACT_args_mask_batch] = args->mask_batch, slots[FK_FACT_args_mask_heads] = args->mask_heads;
  return fk_read_number(slots, FK_FACT_args_mask_bytes, (int64_t)args->mask_bytes, 0, INT64_MAX);
}

static fk_status read_layout(const fk_args* args, int64_t* slots, bool has_scores) {
  FK_TRY(fk_check_planned(slots, FK_FACT_args_layout, args->layout.data, FK_FACT_block_sparse));
  FK_TRY(fk_check_planned(slots, FK_FACT_args_layout_counts, args->layout_counts.data, FK_FACT_list_length));
  FK_TRY(OPTIONAL(block_lengths, block_sparse));
  if (!slots[FK_FACT_block_sparse] || !has_scores) return FK_OK;
  slots[FK_FACT_args_block_lengths_stride] = args->block_lengths_stride;
  const fk_shape rows = {args->batch, (args->q_len - 1) / slots[FK_FACT_block_queries] + 1, slots[FK_FACT_layout_heads],
                         slots[FK_FACT_list_length] ? sizeof(int32_t) : 1};
  FK_TRY(fk_read_tensor(slots, FK_FACT_args_layout, &args->layout, rows, FK_READ));
  if (!args->layout_counts.data) return FK_OK;
  return fk_read_tensor(slots, FK_FACT_args_layout_counts, &args->layout_counts, rows, FK_READ);
}

static fk_status read_masks(const fk_args* args, int64_t* slots, bool has_scores) {
  FK_TRY(POINTER(valid_keys, holes, !has_scores));
  FK_TRY(POINTER(positions, positions, !has_scores));
  FK_TRY(POINTER(tree, tree, !has_scores));
  slots[FK_FACT_args_valid_keys_stride] = args->valid_keys_stride;
  slots[FK_FACT_args_positions_stride] = args->positions_stride;
  slots[FK_FACT_args_tree_stride] = args->tree_stride;
  FK_TRY(read_layout(args, slots, has_scores));
  return read_custom_mask(args, slots, has_scores);
}

static fk_status read_bias(const fk_args* args, int64_t* slots, bool has_scores) {
  FK_TRY(fk_check_planned(slots, FK_FACT_args_bias, args->bias.data, FK_FACT_bias));
  FK_TRY(fk_check_planned(slots, FK_FACT_args_d_bias, args->d_bias.data, FK_FACT_bias));
  if (!slots[FK_FACT_bias] || !has_scores) return FK_OK;
  const size_t item_bytes = slots[FK_FACT_fp32_bias] ? 4 : 2;
  FK_TRY(fk_read_tensor(slots, FK_FACT_args_bias, &args->bias, fk_query_shape(slots, item_bytes), FK_READ));
  if (!args->d_bias.data) return FK_OK;
  return fk_read_tensor(slots, FK_FACT_args_d_bias, &args->d_bias, fk_query_shape(slots, sizeof(float)), FK_READ);
}

static fk_status read_scoring(const fk_args* args, int64_t* slots) {
  FK_TRY(POINTER(sinks, sinks, false));
  FK_TRY(OPTIONAL(d_sinks, sinks));
  FK_TRY(POINTER(dropout_seed, dropout, false));
  FK_TRY(fk_check_planned(slots, FK_FACT_args_slopes, args->slopes.data, FK_FACT_alibi));
  FK_TRY(fk_check_planned(slots, FK_FACT_args_soft_cap, args->soft_cap != 0, FK_FACT_soft_cap));
  FK_TRY(fk_check_planned(slots, FK_FACT_args_dropout, args->dropout != 0, FK_FACT_dropout));
  if (slots[FK_FACT_soft_cap] && !(args->soft_cap >= 1e-30 && args->soft_cap <= 1e30)) {
    return FK_FAIL(FK_INVALID, "args.soft_cap is %g; it must be positive, from 1e-30 to 1e30", args->soft_cap);
  }
  if (!(args->dropout >= 0 && args->dropout < 1)) {
    return FK_FAIL(FK_INVALID, "args.dropout is %g; it must be from 0 to below 1", args->dropout);
  }
  slots[FK_FACT_args_soft_cap] = fk_float_bits(args->soft_cap);
  slots[FK_FACT_args_dropout] = (int64_t)(args->dropout * 0x1p32);
  const fk_shape slopes = {args->batch, 1, slots[FK_FACT_heads], sizeof(float)};
  return slots[FK_FACT_alibi] ? fk_read_tensor(slots, FK_FACT_args_slopes, &args->slopes, slopes, FK_READ) : FK_OK;
}

fk_status fk_read_features(const fk_args* args, int64_t* slots) {
  const bool has_scores = args->batch && args->q_len && args->kv_len;
  FK_TRY(read_batch(args, slots));
  FK_TRY(read_indices(args, slots, has_scores));
  FK_TRY(read_masks(args, slots, has_scores));
  FK_TRY(read_bias(args, slots, has_scores));
  FK_TRY(fk_read_scales(args, slots));
  return read_scoring(args, slots);
}
