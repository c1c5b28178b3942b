#include "trial.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "facts.h"

enum { GUARD_ELEMENTS = 256, POISON = 0xff };  // all ones are a NaN in every dtype

size_t fk_trial_index(const fk_tensor* tensor, int64_t batch, int64_t token, int64_t head) {
  return (size_t)(GUARD_ELEMENTS + batch * tensor->batch_stride + token * tensor->token_stride +
                  head * tensor->head_stride);
}

int64_t fk_keys_seen(const fk_problem* problem, int64_t query) {
  if (problem->mask == FK_MASK_NONE) return problem->kv_len;
  const int64_t corner = problem->diagonal == FK_DIAGONAL_BOTTOM_RIGHT ? problem->kv_len - problem->q_len : 0;
  const double keys = (double)(query + 1 + corner) + (double)problem->causal_offset;
  return (int64_t)fmax(0, fmin(keys, (double)problem->kv_len));
}

static fk_status upload(const fk_trial* trial, const fk_trial_buffer* buffer) {
  return fk_device_copy(trial->setup.problem.device, buffer->device, buffer->host, buffer->bytes);
}

static fk_status download(const fk_trial* trial, const fk_trial_buffer* buffer) {
  return fk_device_copy(trial->setup.problem.device, buffer->host, buffer->device, buffer->bytes);
}

static fk_status fill(const fk_trial* trial, const fk_trial_buffer* buffer, int byte) {
  memset(buffer->host, byte, buffer->bytes);
  return upload(trial, buffer);
}

static void release(const fk_trial* trial, fk_trial_buffer* buffer) {
  fk_device_free(trial->setup.problem.device, buffer->device);
  free(buffer->host);
  *buffer = (fk_trial_buffer){0};
}

static fk_status allocate(const fk_trial* trial, fk_trial_buffer* buffer, size_t bytes) {
  release(trial, buffer);
  buffer->bytes = bytes;
  FK_TRY(fk_device_alloc(trial->setup.problem.device, bytes, &buffer->device));
  buffer->host = malloc(bytes + 1);
  return buffer->host ? FK_OK : FK_NO_MEMORY();
}

static fk_status allocate_tensor(const fk_trial* trial, fk_trial_buffer* buffer, fk_tensor* tensor, int64_t tokens,
                                 int64_t heads, int64_t channels, size_t element_bytes) {
  const int64_t batch = trial->setup.problem.batch;
  if ((double)batch * (double)tokens * (double)heads * (double)channels > 0x1p40) {
    return FK_FAIL(FK_INVALID, "a tensor of this problem has over 2^40 elements");
  }
  *tensor = (fk_tensor){NULL, tokens * heads * channels, heads * channels, channels};
  if (trial->setup.scattered) {
    tensor->token_stride = channels + 8;
    tensor->head_stride = (tokens + 1) * tensor->token_stride;
    tensor->batch_stride = heads * tensor->head_stride + 24;
  }
  FK_TRY(allocate(trial, buffer, (fk_trial_index(tensor, batch, 0, 0) + GUARD_ELEMENTS) * element_bytes));
  tensor->data = (char*)buffer->device + GUARD_ELEMENTS * element_bytes;
  return FK_OK;
}

// Keys that no query sees stay NaN.
static fk_status make_input(fk_trial* trial, fk_role role, fk_trial_buffer* buffer, fk_tensor* tensor) {
  const fk_problem* p = &trial->setup.problem;
  const int64_t heads = role == FK_ROLE_Q ? p->heads : p->kv_heads;
  const int64_t channels = role == FK_ROLE_V ? p->v_head_dim : p->head_dim;
  const int64_t tokens = role == FK_ROLE_Q ? p->q_len : p->kv_len;
  const int64_t named_tokens = role == FK_ROLE_Q ? p->q_len : fk_keys_seen(p, p->q_len - 1);
  FK_TRY(allocate_tensor(trial, buffer, tensor, tokens, heads, channels, sizeof(uint16_t)));
  memset(buffer->host, POISON, buffer->bytes);

  fk_inputs inputs = {trial->setup.kind, (fk_dtype)p->dtype, p->head_dim, p->kv_len, (uint64_t)role << 48};
  for (int64_t row = 0; row < p->batch * named_tokens * heads; row++) {
    const int64_t token = row / heads % named_tokens;
    uint16_t* elements =
        (uint16_t*)buffer->host + fk_trial_index(tensor, row / heads / named_tokens, token, row % heads);
    for (int64_t c = 0; c < channels; c++) {
      elements[c] = fk_dtype_encode(inputs.dtype, fk_input_draw(&inputs, role, token, c));
    }
  }
  return upload(trial, buffer);
}

fk_status fk_trial_create(const fk_trial_setup* setup, fk_trial* trial) {
  *trial = (fk_trial){.setup = *setup};
  const fk_problem* p = &trial->setup.problem;
  FK_TRY(fk_problem_read(&setup->problem, &trial->setup.problem));
  fk_args* args = &trial->args;
  *args = (fk_args){.size = sizeof *args, .batch = p->batch, .q_len = p->q_len, .kv_len = p->kv_len};
  args->scale = (float)(setup->scale_factor / sqrt((double)p->head_dim));
  FK_TRY(make_input(trial, FK_ROLE_Q, &trial->q, &args->q));
  FK_TRY(make_input(trial, FK_ROLE_K, &trial->k, &args->k));
  FK_TRY(make_input(trial, FK_ROLE_V, &trial->v, &args->v));
  FK_TRY(allocate_tensor(trial, &trial->o, &args->o, p->q_len, p->heads, p->v_head_dim, sizeof(uint16_t)));
  FK_TRY(allocate_tensor(trial, &trial->lse, &args->lse, p->q_len, p->heads, 1, sizeof(float)));
  if (!setup->scattered) args->lse = (fk_tensor){args->lse.data, p->heads * p->q_len, 1, p->q_len};
  return FK_OK;
}

void fk_trial_destroy(fk_trial* trial) {
  fk_trial_buffer* buffers[] = {&trial->q,   &trial->k,         &trial->v,    &trial->o,
                                &trial->lse, &trial->workspace, &trial->state};
  // After a fault on the device freeing fails too, and its message must not replace the cause.
  char cause[FK_MESSAGE_BYTES];
  snprintf(cause, sizeof cause, "%s", fk_last_error());
  for (size_t i = 0; i < FK_COUNT(buffers); i++) release(trial, buffers[i]);
  fk_set_error("%s", cause);
}

fk_status fk_trial_equip(fk_trial* trial, const fk_plan* plan, bool with_state) {
  const size_t state_bytes = with_state ? fk_plan_state_bytes(plan) : 0;
  FK_TRY(allocate(trial, &trial->state, state_bytes));
  FK_TRY(allocate(trial, &trial->workspace, fk_plan_workspace_bytes(plan) - state_bytes));
  trial->args.state = trial->state.device;
  trial->args.state_bytes = trial->state.bytes;
  trial->args.workspace = trial->workspace.device;
  trial->args.workspace_bytes = trial->workspace.bytes;
  FK_TRY(fill(trial, &trial->workspace, POISON));
  return fill(trial, &trial->state, 0);
}

fk_status fk_trial_run(fk_trial* trial, const fk_plan* plan) {
  FK_TRY(fill(trial, &trial->o, POISON));
  FK_TRY(fill(trial, &trial->lse, POISON));
  FK_TRY(fk_run(plan, &trial->args));
  FK_TRY(download(trial, &trial->o));
  FK_TRY(download(trial, &trial->lse));
  return download(trial, &trial->state);
}

fk_status fk_trial_verify(fk_trial* trial, const fk_plan* plan, fk_accuracy* accuracy) {
  FK_TRY(fk_trial_equip(trial, plan, true));
  FK_TRY(fk_trial_run(trial, plan));
  return fk_trial_compare(trial, accuracy);
}
