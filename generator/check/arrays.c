// Builds the device arrays of a trial's features, with the contents that scene.h defines.
#include <string.h>

#include "facts.h"
#include "trial.h"

static const uint64_t SEED = 0x0123456789abcdef;

// Allocates an array, and points `items` at its host copy and the field of fk_args at its device copy.
#define ARRAY(items, array, count, byte, argument)                                                       \
  FK_TRY(fk_mirror_allocate(p->device, &trial->arrays[array], (size_t)(count) * sizeof *(items), byte)); \
  (items) = trial->arrays[array].host, trial->args.argument = trial->arrays[array].device

static fk_status add_starts(fk_trial* trial, const fk_problem* p) {
  int32_t* q_starts = NULL;
  ARRAY(q_starts, FK_Q_STARTS, p->batch + 1, 0, q_starts);
  int32_t* kv_starts = NULL;
  ARRAY(kv_starts, FK_KV_STARTS, p->batch + 1, 0, kv_starts);
  for (int64_t i = 0; i < p->batch; i++) {
    const fk_sequence s = fk_sequence_of(p, i);
    q_starts[i] = (int32_t)s.q_start, q_starts[i + 1] = (int32_t)(s.q_start + s.q_len);
    kv_starts[i] = (int32_t)s.kv_start, kv_starts[i + 1] = (int32_t)(s.kv_start + s.kv_len);
  }
  if (p->cached) trial->args.kv_starts = NULL;
  return FK_OK;
}

// A batch of one sequence has no page table. A larger batch has its pages in reverse order, with -1 for the entries
// that a sequence does not reach.
static fk_status add_cache(fk_trial* trial, const fk_problem* p) {
  fk_args* args = &trial->args;
  FK_TRY(fk_mirror_allocate(p->device, &trial->arrays[FK_ERRORS], sizeof *args->errors, 0));
  int32_t* lengths = NULL;
  ARRAY(lengths, FK_KV_LENGTHS, p->batch, 0, kv_lengths);
  int32_t* pads = NULL;
  ARRAY(pads, FK_LEFT_PADS, p->batch, 0, left_pads);
  args->errors = trial->arrays[FK_ERRORS].device, args->kv_added = 2;
  for (int64_t i = 0; i < p->batch; i++) {
    const fk_sequence s = fk_sequence_of(p, i);
    pads[i] = (int32_t)s.kv_start, lengths[i] = (int32_t)(s.kv_start + s.kv_len - args->kv_added);
  }
  if ((p->batch == 1 && !p->indices) || !p->kv_len) return FK_OK;
  args->page_size = trial->setup.scattered ? 5 : 16;
  args->page_table_stride = (p->kv_len + args->page_size - 1) / args->page_size;
  args->pages = p->batch * args->page_table_stride;
  int32_t* table = NULL;
  ARRAY(table, FK_PAGE_TABLE, args->pages, 0xff, page_table);
  for (int64_t i = 0; i < args->pages; i++) {
    const int64_t length = lengths[i / args->page_table_stride] + args->kv_added;
    if (i % args->page_table_stride * args->page_size < length) table[i] = (int32_t)(args->pages - 1 - i);
  }
  return FK_OK;
}

// The lists name the slots that the page table gives, and have -1 where there would be holes.
static fk_status add_indices(fk_trial* trial, const fk_problem* p) {
  int32_t* indices = NULL;
  ARRAY(indices, FK_INDICES, p->batch * p->kv_len, 0xff, indices);
  trial->args.indices_stride = p->kv_len, trial->args.page_table = NULL;
  for (int64_t i = 0; i < p->batch; i++) {
    const fk_sequence s = fk_sequence_of(p, i);
    for (int64_t key = 0; key < s.kv_len; key++) {
      const fk_trial_slot slot = fk_trial_slot_of(trial, FK_K, &s, key);
      if (!fk_key_is_used(p, &s, key)) continue;
      indices[i * p->kv_len + s.kv_start + key] = (int32_t)(slot.entry * trial->args.page_size + slot.token);
    }
  }
  return FK_OK;
}

static fk_status add_holes(fk_trial* trial, const fk_problem* p) {
  const int64_t words = trial->args.valid_keys_stride = (p->kv_len + 31) / 32;
  const int64_t entries = p->packed && !p->cached ? 1 : p->batch;
  uint32_t* valid = NULL;
  ARRAY(valid, FK_VALID_KEYS, entries * words, 0, valid_keys);
  for (int64_t bit = 0; bit < 32 * entries * words; bit++) {
    valid[bit / 32] |= (uint32_t)fk_key_is_valid(p, bit / 32 / words, bit % (32 * words)) << bit % 32;
  }
  return FK_OK;
}

static fk_status add_positions(fk_trial* trial, const fk_problem* p) {
  int32_t* positions = NULL;
  ARRAY(positions, FK_POSITIONS, p->kv_len, 0, positions);
  for (int64_t key = 0; key < p->kv_len; key++) positions[key] = (int32_t)fk_key_position(key);
  return FK_OK;
}

static fk_status add_tree(fk_trial* trial, const fk_problem* p) {
  uint64_t* tree = NULL;
  ARRAY(tree, FK_TREE, p->q_len, 0, tree);
  for (int64_t i = 0; i < (p->packed ? p->batch : 1); i++) {
    const fk_sequence s = fk_sequence_of(p, i);
    for (int64_t bit = 0; bit < 64 * s.q_len; bit++) {
      tree[s.q_start + bit / 64] |= (uint64_t)fk_tree_shows(bit / 64, bit % 64) << bit % 64;
    }
  }
  return FK_OK;
}

static fk_status add_mask(fk_trial* trial, const fk_problem* p) {
  fk_mirror* mask = &trial->arrays[FK_MASK];
  FK_TRY(fk_prepare_on_host(p, mask));
  trial->args.mask = mask->device, trial->args.mask_bytes = mask->bytes;
  trial->args.mask_batch = 1, trial->args.mask_heads = fk_plane_count(p);
  return FK_OK;
}

static fk_status add_layout(fk_trial* trial, const fk_problem* p) {
  const int64_t rows = (p->q_len + p->block_queries - 1) / p->block_queries;
  const int64_t columns = (p->kv_len + p->block_keys - 1) / p->block_keys, items = fk_given_or(p->list_length, columns);
  const int64_t count = p->batch * p->layout_heads * rows * items;
  trial->args.layout = (fk_tensor){NULL, p->layout_heads * rows * items, items, rows * items};
  uint8_t* flags = NULL;
  ARRAY(flags, FK_LAYOUT, count * (p->list_length ? 4 : 1), 0, layout.data);
  int32_t* const numbers = trial->arrays[FK_LAYOUT].host;
  for (int64_t i = 0; i < count; i++) {
    const int64_t row = i / items % rows, plane = i / items / rows % p->layout_heads;
    const int64_t entry = i / items / rows / p->layout_heads;
    if (p->list_length) {
      numbers[i] = (int32_t)fk_listed_block(p, entry, plane, row, i % items);
    } else {
      flags[i] = fk_layout_keeps(p, entry, plane, row, i % items);
    }
  }
  int32_t* lengths = NULL;
  ARRAY(lengths, FK_BLOCK_LENGTHS, columns, 0, block_lengths);
  for (int64_t column = 0; column < columns; column++) lengths[column] = (int32_t)fk_block_length(p, column);
  return FK_OK;
}

static fk_status add_dropout(fk_trial* trial, const fk_problem* p) {
  uint64_t* seed = NULL;
  ARRAY(seed, FK_SEED, 1, 0, dropout_seed);
  *seed = SEED, trial->args.dropout = 0.2;
  return FK_OK;
}

static void store_item(fk_input_dtype dtype, double value, void* items, int64_t index) {
  const fk_dtype half = dtype == FK_ITEM_fp16 ? FK_DTYPE_FP16 : FK_DTYPE_BF16;
  const size_t bytes = fk_input_item_bytes(dtype);
  if (bytes == 1) ((uint8_t*)items)[index] = (uint8_t)value;
  if (bytes == 2) ((uint16_t*)items)[index] = fk_dtype_encode(half, value);
  if (dtype == FK_ITEM_int32) ((int32_t*)items)[index] = (int32_t)value;
  if (dtype == FK_ITEM_int64) ((int64_t*)items)[index] = (int64_t)value;
  if (dtype == FK_ITEM_fp32) ((float*)items)[index] = (float)value;
}

static fk_status add_input(fk_trial* trial, const fk_problem* p, int index) {
  const fk_graph_input* declared = &trial->setup.graph->inputs[index];
  fk_input* input = &trial->inputs[index];
  fk_mirror* buffer = &trial->input_buffers[index];
  *input = (fk_input){declared->name, .value = fk_input_value(declared, 0)};
  trial->args.inputs = trial->inputs, trial->args.input_count = index + 1;
  if (declared->is_scalar) return FK_OK;
  int64_t count = 1;
  for (int axis = declared->axes; axis-- > 0; count *= input->sizes[axis]) {
    input->sizes[axis] = fk_input_size(declared, axis), input->strides[axis] = count;
  }
  const size_t gradient_bytes = declared->is_learned ? (size_t)count * sizeof(float) : 0;  // these follow the elements
  const size_t bytes = ((size_t)count * fk_input_item_bytes(declared->dtype) + 3) / 4 * 4;
  FK_TRY(fk_mirror_allocate(p->device, buffer, bytes + gradient_bytes, 0));
  for (int64_t i = 0; i < count; i++) store_item(declared->dtype, fk_input_value(declared, i), buffer->host, i);
  input->data = buffer->device, input->gradient = (float*)((char*)buffer->device + bytes);
  return fk_mirror_upload(p->device, buffer);
}

fk_status fk_trial_add_arrays(fk_trial* trial) {
  const fk_problem* p = &trial->setup.problem;
  if (p->packed) FK_TRY(add_starts(trial, p));
  if (p->cached) FK_TRY(add_cache(trial, p));
  if (p->indices) FK_TRY(add_indices(trial, p));
  if (p->holes) FK_TRY(add_holes(trial, p));
  if (p->positions) FK_TRY(add_positions(trial, p));
  if (p->tree) FK_TRY(add_tree(trial, p));
  if (fk_is_custom(p->mask)) FK_TRY(add_mask(trial, p));
  if (p->block_sparse) FK_TRY(add_layout(trial, p));
  if (p->dropout) FK_TRY(add_dropout(trial, p));
  for (int i = 0; trial->setup.graph && i < trial->setup.graph->input_count; i++) FK_TRY(add_input(trial, p, i));
  for (int array = 0; array < FK_TRIAL_ARRAYS; array++) FK_TRY(fk_mirror_upload(p->device, &trial->arrays[array]));
  return FK_OK;
}
