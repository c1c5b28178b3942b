#include "trial.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "facts.h"
#include "hash.h"

enum { GUARD_ELEMENTS = 256, POISON = 0xff };  // all ones are a NaN in every dtype

static const uint64_t SEED = 0x0123456789abcdef;

// Of every eight sequences the third has no queries, and the sixth no keys.
static int64_t packed_start(int64_t index, int64_t batch, int64_t tokens, int64_t empty) {
  const int64_t margin = tokens >= 16 ? 3 : 0;
  if (index % 8 == empty + 1 && index < batch) index--;
  const double uneven = index > 0 && index < batch ? (double)(fk_split_mix(0, (uint64_t)index) % 64) / 128 : 0;
  return margin + (int64_t)(((double)index + uneven) / (double)batch * (double)(tokens - 2 * margin));
}

fk_sequence fk_sequence_of(const fk_problem* p, int64_t index) {
  if (!p->packed) return (fk_sequence){index, index, 0, p->q_len, 0, p->kv_len};
  const int64_t q_start = packed_start(index, p->batch, p->q_len, 2),
                kv_start = packed_start(index, p->batch, p->kv_len, 5);
  return (fk_sequence){index,    0,
                       q_start,  packed_start(index + 1, p->batch, p->q_len, 2) - q_start,
                       kv_start, packed_start(index + 1, p->batch, p->kv_len, 5) - kv_start};
}

size_t fk_trial_index(const fk_trial_tensor* tensor, int64_t batch, int64_t token, int64_t head) {
  const fk_tensor* layout = &tensor->layout;
  return (size_t)(GUARD_ELEMENTS + batch * layout->batch_stride + token * layout->token_stride +
                  head * layout->head_stride);
}

double fk_trial_get(const fk_trial_tensor* tensor, size_t index) {
  if (tensor->dtype == FK_DTYPE_FP32) return ((const float*)tensor->buffer.host)[index];
  return fk_dtype_decode(tensor->dtype, ((const uint16_t*)tensor->buffer.host)[index]);
}

void fk_trial_set(fk_trial_tensor* tensor, size_t index, double value) {
  if (tensor->dtype == FK_DTYPE_FP32) {
    ((float*)tensor->buffer.host)[index] = (float)value;
  } else {
    ((uint16_t*)tensor->buffer.host)[index] = fk_dtype_encode(tensor->dtype, value);
  }
}

static fk_status upload(const fk_trial* trial, const fk_trial_buffer* buffer) {
  return fk_device_copy(trial->setup.problem.device, buffer->device, buffer->host, buffer->bytes);
}

static fk_status download(const fk_trial* trial, const fk_trial_buffer* buffer) {
  return fk_device_copy(trial->setup.problem.device, buffer->host, buffer->device, buffer->bytes);
}

static void release(const fk_trial* trial, fk_trial_buffer* buffer) {
  fk_device_free(trial->setup.problem.device, buffer->device);
  free(buffer->host);
  *buffer = (fk_trial_buffer){0};
}

static fk_status allocate(const fk_trial* trial, fk_trial_buffer* buffer, size_t bytes, int byte) {
  release(trial, buffer);
  buffer->bytes = bytes;
  FK_TRY(fk_device_alloc(trial->setup.problem.device, bytes, &buffer->device));
  buffer->host = malloc(bytes + 1);
  if (buffer->host) memset(buffer->host, byte, bytes);
  return buffer->host ? FK_OK : FK_NO_MEMORY();
}

static fk_status allocate_tensor(const fk_trial* trial, fk_trial_tensor* t) {
  if ((double)t->batch * (double)t->tokens * (double)t->heads * (double)t->channels > 0x1p40) {
    return FK_FAIL(FK_INVALID, "a tensor of this problem has over 2^40 elements");
  }
  const int64_t row = t->heads * t->channels;
  t->layout = t->channels == 1 ? (fk_tensor){NULL, t->tokens * row, 1, t->tokens}
                               : (fk_tensor){NULL, t->tokens * row, row, t->channels};
  if (trial->setup.scattered && t != &trial->tensors[FK_SINKS] && t != &trial->tensors[FK_D_SINKS]) {
    t->layout.token_stride = t->channels + 8;
    t->layout.head_stride = (t->tokens + 1) * t->layout.token_stride;
    t->layout.batch_stride = t->heads * t->layout.head_stride + 24;
  }
  const size_t element_bytes = fk_dtype_bytes(t->dtype);
  FK_TRY(allocate(trial, &t->buffer, (fk_trial_index(t, t->batch, 0, 0) + GUARD_ELEMENTS) * element_bytes, POISON));
  t->layout.data = (char*)t->buffer.device + GUARD_ELEMENTS * element_bytes;
  return FK_OK;
}

static void shape_tensors(fk_trial* trial) {
  const fk_problem* p = &trial->setup.problem;
  const int64_t batch = p->packed ? 1 : p->batch;
  const bool backward = p->pass == FK_PASS_BACKWARD;
  const fk_dtype in = (fk_dtype)p->dtype, out = (fk_dtype)p->out_dtype;
  fk_trial_tensor* t = trial->tensors;
#define SHAPE(role, name, ...) t[role] = (fk_trial_tensor){name, {0}, {0}, __VA_ARGS__}
  SHAPE(FK_Q, "Q", batch, p->q_len, p->heads, p->head_dim, in);
  SHAPE(FK_K, "K", batch, p->kv_len, p->kv_heads, p->head_dim, in);
  SHAPE(FK_V, "V", batch, p->kv_len, p->kv_heads, p->v_head_dim, in);
  SHAPE(FK_O, "O", batch, p->q_len, p->heads, p->v_head_dim, backward ? in : out);
  SHAPE(FK_LSE, "the LSE", batch, p->q_len, p->heads, 1, FK_DTYPE_FP32);
  if (p->alibi) SHAPE(FK_SLOPES, "the slopes", p->batch, 1, p->heads, 1, FK_DTYPE_FP32);
  if (p->sinks) SHAPE(FK_SINKS, "the sinks", 1, 1, p->heads, 1, FK_DTYPE_FP32);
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

static fk_status add_starts(fk_trial* trial) {
  const fk_problem* p = &trial->setup.problem;
  FK_TRY(allocate(trial, &trial->starts, 2 * (size_t)(p->batch + 1) * sizeof(int32_t), 0));
  int32_t* starts = trial->starts.host;
  for (int64_t i = 0; i < p->batch; i++) {
    const fk_sequence s = fk_sequence_of(p, i);
    starts[i] = (int32_t)s.q_start, starts[i + 1] = (int32_t)(s.q_start + s.q_len);
    starts[p->batch + 1 + i] = (int32_t)s.kv_start, starts[p->batch + 2 + i] = (int32_t)(s.kv_start + s.kv_len);
  }
  trial->args.q_starts = trial->starts.device;
  trial->args.kv_starts = trial->args.q_starts + p->batch + 1;
  return upload(trial, &trial->starts);
}

static fk_status add_dropout(fk_trial* trial) {
  FK_TRY(allocate(trial, &trial->seed, sizeof SEED, 0));
  memcpy(trial->seed.host, &SEED, sizeof SEED);
  trial->args.dropout = 0.2;
  trial->args.dropout_seed = trial->seed.device;
  return upload(trial, &trial->seed);
}

fk_status fk_trial_create(const fk_trial_setup* setup, fk_trial* trial) {
  *trial = (fk_trial){.setup = *setup};
  const fk_problem* p = &trial->setup.problem;
  FK_TRY(fk_problem_read(&setup->problem, &trial->setup.problem));
  shape_tensors(trial);
  fk_trial_tensor* t = trial->tensors;
  for (int role = 0; role < FK_TRIAL_TENSORS; role++) {
    if (t[role].name) FK_TRY(allocate_tensor(trial, &t[role]));
  }
  trial->args = (fk_args){
      sizeof(fk_args),
      .batch = p->batch,
      .q_len = p->q_len,
      .kv_len = p->kv_len,
      .scale = (float)(setup->scale_factor / sqrt((double)p->head_dim)),
      .soft_cap = p->soft_cap ? 5 : 0,
      .q = t[FK_Q].layout,
      .k = t[FK_K].layout,
      .v = t[FK_V].layout,
      .o = t[FK_O].layout,
      .lse = t[FK_LSE].layout,
      .slopes = t[FK_SLOPES].layout,
      .sinks = t[FK_SINKS].layout.data,
      .d_o = t[FK_D_O].layout,
      .d_lse = t[FK_D_LSE].layout,
      .d_q = t[FK_D_Q].layout,
      .d_k = t[FK_D_K].layout,
      .d_v = t[FK_D_V].layout,
      .d_sinks = t[FK_D_SINKS].layout.data,
  };
  if (p->packed) FK_TRY(add_starts(trial));
  if (p->dropout) FK_TRY(add_dropout(trial));
  FK_TRY(fk_trial_fill(trial));
  for (fk_trial_role role = 0; role < trial->first_result; role++) FK_TRY(upload(trial, &t[role].buffer));
  return FK_OK;
}

void fk_trial_destroy(fk_trial* trial) {
  fk_trial_buffer* buffers[] = {&trial->starts, &trial->seed, &trial->workspace, &trial->state};
  // After a fault on the device freeing fails too, and its message must not replace the cause.
  char cause[FK_MESSAGE_BYTES];
  snprintf(cause, sizeof cause, "%s", fk_last_error());
  for (size_t i = 0; i < FK_COUNT(buffers); i++) release(trial, buffers[i]);
  for (int role = 0; role < FK_TRIAL_TENSORS; role++) release(trial, &trial->tensors[role].buffer);
  fk_set_error("%s", cause);
}

fk_status fk_trial_equip(fk_trial* trial, const fk_plan* plan, bool with_state) {
  const size_t state_bytes = with_state ? fk_plan_state_bytes(plan) : 0;
  FK_TRY(allocate(trial, &trial->state, state_bytes, 0));
  FK_TRY(allocate(trial, &trial->workspace, fk_plan_workspace_bytes(plan) - state_bytes, POISON));
  trial->args.state = trial->state.device;
  trial->args.state_bytes = trial->state.bytes;
  trial->args.workspace = trial->workspace.device;
  trial->args.workspace_bytes = trial->workspace.bytes;
  FK_TRY(upload(trial, &trial->workspace));
  return upload(trial, &trial->state);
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
    FK_TRY(upload(trial, &trial->tensors[role].buffer));
  }
  FK_TRY(fk_run(plan, &trial->args));
  for (fk_trial_role role = trial->first_result; role < trial->end_result; role++) {
    FK_TRY(download(trial, &trial->tensors[role].buffer));
  }
  return download(trial, &trial->state);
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
