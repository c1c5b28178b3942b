// Lays out and allocates a trial's tensors, and runs a plan on them.
#include "trial.h"

#include <math.h>
#include <string.h>

#include "hash.h"
#include "problem.h"

enum { GUARD_ELEMENTS = 256, POISON = 0xff };  // all ones are a NaN in every dtype

size_t fk_trial_index(const fk_trial_tensor* tensor, int64_t batch, int64_t token, int64_t head) {
  const fk_tensor* layout = &tensor->layout;
  return (size_t)(GUARD_ELEMENTS + batch * layout->batch_stride + token * layout->token_stride +
                  head * layout->head_stride);
}

fk_trial_slot fk_trial_slot_of(const fk_trial* trial, fk_trial_role role, const fk_sequence* s, int64_t token) {
  if (role != FK_K && role != FK_V) return (fk_trial_slot){s->q_entry, s->q_start + token};
  const fk_args* args = &trial->args;
  const int64_t index = s->kv_start + token;
  if (!trial->arrays[FK_PAGE_TABLE].bytes) return (fk_trial_slot){s->kv_entry, index};
  const int32_t* table = trial->arrays[FK_PAGE_TABLE].host;
  return (fk_trial_slot){table[s->index * args->page_table_stride + index / args->page_size], index % args->page_size};
}

double fk_trial_get(const fk_trial_tensor* tensor, size_t index) {
  const uint8_t* bytes = tensor->buffer.host;
  const int bits = fk_dtype_bits(tensor->dtype);
  if (bits == 32) return ((const float*)tensor->buffer.host)[index];
  if (bits == 4) return fk_dtype_decode(tensor->dtype, bytes[index / 2] >> index % 2 * 4 & 15);
  return fk_dtype_decode(tensor->dtype, bits == 8 ? bytes[index] : ((const uint16_t*)tensor->buffer.host)[index]);
}

void fk_trial_set(fk_trial_tensor* tensor, size_t index, double value) {
  uint8_t* bytes = tensor->buffer.host;
  const int bits = fk_dtype_bits(tensor->dtype);
  const unsigned code = bits < 32 ? fk_dtype_encode(tensor->dtype, value) : 0;
  if (bits == 32) ((float*)tensor->buffer.host)[index] = (float)value;
  if (bits == 16) ((uint16_t*)tensor->buffer.host)[index] = (uint16_t)code;
  if (bits == 8) bytes[index] = (uint8_t)code;
  if (bits == 4) bytes[index / 2] = (uint8_t)((bytes[index / 2] & 0xf0U >> index % 2 * 4) | code << index % 2 * 4);
}

static fk_status allocate_tensor(const fk_trial* trial, fk_trial_tensor* t) {
  if ((double)t->batch * (double)t->tokens * (double)t->heads * (double)t->channels > 0x1p40) {
    return FK_FAIL(FK_INVALID, "a tensor of this problem has over 2^40 elements");
  }
  const int64_t row = t->heads * t->channels;
  t->layout = t->channels == 1 ? (fk_tensor){NULL, t->tokens * row, 1, t->tokens}
                               : (fk_tensor){NULL, t->tokens * row, row, t->channels};
  if (trial->setup.scattered && t != &trial->tensors[FK_SINKS] && t != &trial->tensors[FK_D_SINKS]) {
    const int64_t gap = fk_is_narrow(t->dtype) ? 32 : 8;
    t->layout.token_stride = t->channels + gap;
    t->layout.head_stride = (t->tokens + 1) * t->layout.token_stride;
    t->layout.batch_stride = t->heads * t->layout.head_stride + 3 * gap;
  }
  const size_t bits = (size_t)fk_dtype_bits(t->dtype);
  FK_TRY(fk_mirror_allocate(trial->setup.problem.device, &t->buffer,
                            (fk_trial_index(t, t->batch, 0, 0) + GUARD_ELEMENTS) * bits / 8, POISON));
  t->layout.data = (char*)t->buffer.device + GUARD_ELEMENTS * bits / 8;
  return FK_OK;
}

static void shape_tensors(fk_trial* trial) {
  const fk_problem* p = &trial->setup.problem;
  const int64_t batch = p->packed ? 1 : p->batch;
  const bool backward = p->pass == FK_PASS_BACKWARD;
  const fk_dtype in = fk_half_dtype(p), out = (fk_dtype)p->out_dtype;
  fk_trial_tensor* t = trial->tensors;
#define SHAPE(role, name, ...) t[role] = (fk_trial_tensor){name, {0}, {0}, __VA_ARGS__}
  SHAPE(FK_Q, "Q", batch, p->q_len, p->heads, p->head_dim, (fk_dtype)p->dtype);
  SHAPE(FK_K, "K", trial->args.pages, trial->args.page_size, p->kv_heads, p->head_dim, (fk_dtype)fk_k_dtype(p));
  if (!p->latent)
    SHAPE(FK_V, "V", trial->args.pages, trial->args.page_size, p->kv_heads, p->v_head_dim, (fk_dtype)fk_v_dtype(p));
  if (p->scaled_rows) SHAPE(FK_K_TAIL, "K's tail", t[FK_K].batch, t[FK_K].tokens, p->kv_heads, FK_TRIAL_TAIL_DIM, in);
  SHAPE(FK_O, "O", batch, p->q_len, p->heads, p->v_head_dim, backward ? in : out);
  SHAPE(FK_LSE, "the LSE", batch, p->q_len, p->heads, 1, FK_DTYPE_FP32);
  if (p->alibi) SHAPE(FK_SLOPES, "the slopes", p->batch, 1, p->heads, 1, FK_DTYPE_FP32);
  if (p->sinks) SHAPE(FK_SINKS, "the sinks", 1, 1, p->heads, 1, FK_DTYPE_FP32);
  if (p->bias) SHAPE(FK_BIAS, "the bias", 1, p->q_len, fk_plane_count(p), p->kv_len, p->fp32_bias ? FK_DTYPE_FP32 : in);
  trial->first_result = backward ? FK_D_Q : FK_O;
  trial->end_result = !backward ? FK_D_Q : p->sinks ? FK_TRIAL_TENSORS : FK_D_SINKS;
  if (!backward) return;
  SHAPE(FK_D_O, "dO", batch, p->q_len, p->heads, p->v_head_dim, in);
  if (trial->setup.scattered) SHAPE(FK_D_LSE, "dLSE", batch, p->q_len, p->heads, 1, FK_DTYPE_FP32);
  SHAPE(FK_D_Q, "dQ", batch, p->q_len, p->heads, p->head_dim, out);
  SHAPE(FK_D_K, "dK", batch, p->kv_len, p->kv_heads, p->head_dim, out);
  SHAPE(FK_D_V, "dV", batch, p->kv_len, p->kv_heads, p->v_head_dim, out);
  if (p->sinks) SHAPE(FK_D_SINKS, "the sinks' gradient", 1, 1, p->heads, 1, FK_DTYPE_FP32);
#undef SHAPE
}

// A scattered trial passes latent queries and keys in two parts, which are views of the whole ones.
static void pass_latent(fk_trial* trial) {
  const fk_problem* p = &trial->setup.problem;
  fk_args* args = &trial->args;
  if (p->scaled_rows) {
    args->k_tail = trial->tensors[FK_K_TAIL].layout, args->tail_dim = FK_TRIAL_TAIL_DIM;
    args->scale_block = FK_TRIAL_SCALE_BLOCK;
    args->scale_bytes = (int64_t)fk_item_bytes(trial->tensors[FK_K_SCALES].dtype);
  }
  if (!trial->setup.scattered) return;
  args->q_v = args->q, args->v = args->k;
  args->q.data = (char*)args->q.data + 2 * p->v_head_dim;
  if (!p->scaled_rows) args->k.data = (char*)args->k.data + fk_item_bytes(fk_k_dtype(p)) * (size_t)p->v_head_dim;
}

fk_status fk_trial_create(const fk_trial_setup* setup, fk_trial* trial) {
  *trial = (fk_trial){.setup = *setup};
  const fk_problem* p = &trial->setup.problem;
  FK_TRY(fk_problem_read(&setup->problem, &trial->setup.problem));
  if (fk_is_helper(p->pass)) {
    return FK_FAIL(FK_UNSUPPORTED, "%s has one kernel, and is not timed", fk_value_name(FK_FACT_pass, p->pass));
  }
  fk_args* args = &trial->args;
  *args = (fk_args){sizeof(fk_args),
                    .batch = p->batch,
                    .q_len = p->q_len,
                    .kv_len = p->kv_len,
                    .scale = (float)(setup->scale_factor / sqrt((double)p->head_dim)),
                    .soft_cap = p->soft_cap ? 5 : 0,
                    .pages = p->packed && !p->cached ? 1 : p->batch,
                    .page_size = p->kv_len};
  FK_TRY(fk_trial_add_arrays(trial));
  shape_tensors(trial);
  fk_trial_shape_scales(trial);
  fk_trial_tensor* t = trial->tensors;
  for (int role = 0; role < FK_TRIAL_TENSORS; role++) {
    if (t[role].name) FK_TRY(allocate_tensor(trial, &t[role]));
  }
  args->q = t[FK_Q].layout, args->k = t[FK_K].layout, args->v = t[FK_V].layout;
  args->o = t[FK_O].layout, args->lse = t[FK_LSE].layout;
  args->d_o = t[FK_D_O].layout, args->d_lse = t[FK_D_LSE].layout;
  args->d_q = t[FK_D_Q].layout, args->d_k = t[FK_D_K].layout, args->d_v = t[FK_D_V].layout;
  args->slopes = t[FK_SLOPES].layout, args->sinks = t[FK_SINKS].layout.data, args->d_sinks = t[FK_D_SINKS].layout.data;
  args->q_descale = t[FK_Q_DESCALE].layout, args->k_descale = t[FK_K_DESCALE].layout,
  args->v_descale = t[FK_V_DESCALE].layout;
  args->q_scales = t[FK_Q_SCALES].layout, args->k_scales = t[FK_K_SCALES].layout,
  args->v_scales = t[FK_V_SCALES].layout;
  args->bias = t[FK_BIAS].layout, args->bias.batch_stride = 0;
  if (t[FK_BIAS].heads == 1) args->bias.head_stride = 0;
  if (p->latent) pass_latent(trial);
  FK_TRY(fk_trial_fill(trial));
  for (fk_trial_role role = 0; role < trial->first_result; role++)
    FK_TRY(fk_mirror_upload(trial->setup.problem.device, &t[role].buffer));
  return FK_OK;
}

void fk_trial_destroy(fk_trial* trial) {
  const int64_t device = trial->setup.problem.device;
  for (int array = 0; array < FK_TRIAL_ARRAYS; array++) fk_mirror_release(device, &trial->arrays[array]);
  for (int role = 0; role < FK_TRIAL_TENSORS; role++) fk_mirror_release(device, &trial->tensors[role].buffer);
  for (int input = 0; input < FK_MAX_INPUTS; input++) fk_mirror_release(device, &trial->input_buffers[input]);
  fk_mirror_release(device, &trial->workspace);
  fk_mirror_release(device, &trial->state);
}

fk_status fk_trial_equip(fk_trial* trial, const fk_plan* plan, bool with_state) {
  const size_t state_bytes = with_state ? fk_plan_state_bytes(plan) : 0;
  FK_TRY(fk_mirror_allocate(trial->setup.problem.device, &trial->state, state_bytes, 0));
  FK_TRY(fk_mirror_allocate(trial->setup.problem.device, &trial->workspace, fk_plan_workspace_bytes(plan) - state_bytes,
                            POISON));
  trial->args.state = trial->state.device;
  trial->args.state_bytes = trial->state.bytes;
  trial->args.workspace = trial->workspace.device;
  trial->args.workspace_bytes = trial->workspace.bytes;
  FK_TRY(fk_mirror_upload(trial->setup.problem.device, &trial->workspace));
  return fk_mirror_upload(trial->setup.problem.device, &trial->state);
}

static void reset_result(fk_trial_tensor* t, bool is_added_to) {
  memset(t->buffer.host, POISON, t->buffer.bytes);
  for (int64_t row = 0; is_added_to && row < t->batch * t->tokens * t->heads; row++) {
    const size_t first = fk_trial_index(t, row / t->heads / t->tokens, row / t->heads % t->tokens, row % t->heads);
    for (size_t c = 0; c < (size_t)t->channels; c++) fk_trial_set(t, first + c, 1);
  }
}

fk_status fk_trial_run(fk_trial* trial, const fk_plan* plan) {
  for (fk_trial_role role = trial->first_result; role < trial->end_result; role++) {
    reset_result(&trial->tensors[role], trial->setup.problem.accumulate);
    FK_TRY(fk_mirror_upload(trial->setup.problem.device, &trial->tensors[role].buffer));
  }
  FK_TRY(fk_run(plan, &trial->args));
  for (fk_trial_role role = trial->first_result; role < trial->end_result; role++) {
    FK_TRY(fk_mirror_download(trial->setup.problem.device, &trial->tensors[role].buffer));
  }
  FK_TRY(fk_mirror_download(trial->setup.problem.device, &trial->arrays[FK_ERRORS]));
  return fk_mirror_download(trial->setup.problem.device, &trial->state);
}

fk_status fk_trial_verify(fk_trial* trial, const fk_plan* plan, fk_accuracy* accuracy) {
  FK_TRY(fk_trial_equip(trial, plan, true));
  FK_TRY(fk_trial_run(trial, plan));
  return fk_trial_compare(trial, accuracy);
}

uint64_t fk_trial_hash(const fk_trial* trial) {
  uint64_t hash = 0;
  for (fk_trial_role role = trial->first_result; role < trial->end_result; role++) {
    hash = XXH64(trial->tensors[role].buffer.host, trial->tensors[role].buffer.bytes, hash);
  }
  return hash;
}
