// Fills a trial's inputs, and copies single heads of them for the reference.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "trial.h"

static const double MOST_PRODUCTS = 5e7;  // the multiply-adds that may go into computing a backward's O and LSE

static size_t row_index(const fk_trial* trial, fk_trial_role role, const fk_sequence* s, int64_t token, int64_t head) {
  const fk_trial_slot slot = fk_trial_slot_of(trial, role, s, token);
  return fk_trial_index(&trial->tensors[role], slot.entry, slot.token, head);
}

// Returns the place of a channel in K's tail, or a negative number if it is not in one.
static int64_t place_in_tail(const fk_trial* trial, fk_trial_role role, int64_t channel) {
  const fk_problem* p = &trial->setup.problem;
  return p->scaled_rows && fk_trial_holder(trial, role) == FK_K ? channel - (p->head_dim - FK_TRIAL_TAIL_DIM) : -1;
}

static size_t tail_index(const fk_trial* trial, const fk_sequence* s, int64_t token, int64_t head, int64_t place) {
  const fk_trial_slot slot = fk_trial_slot_of(trial, FK_K, s, token);
  return fk_trial_index(&trial->tensors[FK_K_TAIL], slot.entry, slot.token, head) + (size_t)place;
}

static void decode_rows(const fk_trial* trial, fk_trial_role role, const fk_sequence* s, int64_t head, float* to) {
  const fk_trial_tensor* t = &trial->tensors[fk_trial_holder(trial, role)];
  const int64_t channels = role == FK_V ? trial->setup.problem.v_head_dim : t->channels;
  for (int64_t token = 0; token < (role == FK_K || role == FK_V ? s->kv_len : s->q_len); token++) {
    const size_t first = row_index(trial, fk_trial_holder(trial, role), s, token, head);
    for (int64_t c = 0; c < channels; c++) {
      const int64_t place = place_in_tail(trial, role, c);
      *to++ =
          (float)(place >= 0 ? fk_trial_get(&trial->tensors[FK_K_TAIL], tail_index(trial, s, token, head, place))
                             : fk_trial_get(t, first + (size_t)c) * fk_trial_factor(trial, role, s, token, head, c));
    }
  }
}

static double value_at(const fk_trial_tensor* t, int64_t batch, int64_t token, int64_t head) {
  return t->name ? fk_trial_get(t, fk_trial_index(t, batch, token, head)) : 0;
}

static void add_gradient_inputs(const fk_trial* trial, const fk_sequence* s, int64_t head, float* d_o,
                                fk_head_copy* copy) {
  const fk_trial_tensor* t = trial->tensors;
  const int64_t channels = t[FK_O].channels;
  double *lse = copy->doubles, *delta = lse + s->q_len;
  decode_rows(trial, FK_D_O, s, head, d_o);
  for (int64_t query = 0; query < s->q_len; query++) {
    const size_t o = fk_trial_index(&t[FK_O], s->q_entry, s->q_start + query, head);
    lse[query] = value_at(&t[FK_LSE], s->q_entry, s->q_start + query, head);
    delta[query] = -value_at(&t[FK_D_LSE], s->q_entry, s->q_start + query, head);
    for (int64_t c = 0; c < channels; c++)
      delta[query] += d_o[query * channels + c] * fk_trial_get(&t[FK_O], o + (size_t)c);
  }
  copy->head.d_o = d_o, copy->head.lse = lse, copy->head.delta = delta;
}

fk_status fk_trial_copy_head(const fk_trial* trial, const fk_sequence* s, int64_t head, fk_head_copy* copy) {
  const fk_problem* p = &trial->setup.problem;
  const fk_trial_tensor* t = trial->tensors;
  if (!copy->floats)
    copy->floats = malloc((size_t)((p->q_len + p->kv_len) * (p->head_dim + p->v_head_dim) + 1) * sizeof(float));
  if (!copy->doubles) copy->doubles = malloc((size_t)(2 * p->q_len + p->kv_len + 1) * sizeof(double));
  if (!copy->floats || !copy->doubles) return FK_NO_MEMORY();
  copy->weights = copy->doubles + 2 * p->q_len;

  float *q = copy->floats, *k = q + s->q_len * p->head_dim, *v = k + s->kv_len * p->head_dim;
  const int64_t kv_head = head / (p->heads / p->kv_heads);
  decode_rows(trial, FK_Q, s, head, q);
  decode_rows(trial, FK_K, s, kv_head, k);
  decode_rows(trial, FK_V, s, kv_head, v);
  copy->head = (fk_head){p,
                         s->q_len,
                         s->kv_len,
                         q,
                         k,
                         v,
                         trial->args.scale,
                         trial->args.soft_cap,
                         value_at(&t[FK_SLOPES], s->index, 0, head),
                         value_at(&t[FK_SINKS], 0, 0, head),
                         trial->args.dropout,
                         .kv_entry = s->kv_entry,
                         .kv_start = s->kv_start,
                         .plane = head % fk_plane_count(p),
                         .graph = trial->setup.graph,
                         .sequence = s->index,
                         .index = head};
  if (p->dropout) copy->head.salt = fk_dropout_salt(*(const uint64_t*)trial->arrays[FK_SEED].host, s->index, head);
  if (p->pass == FK_PASS_BACKWARD) add_gradient_inputs(trial, s, head, v + s->kv_len * p->v_head_dim, copy);
  return FK_OK;
}

void fk_head_copy_free(fk_head_copy* copy) {
  free(copy->floats);
  free(copy->doubles);
}

static void draw_rows(fk_trial* trial, fk_trial_role role, fk_inputs* inputs, const fk_sequence* s, fk_range tokens) {
  fk_trial_tensor* t = &trial->tensors[role];
  const fk_problem* p = &trial->setup.problem;
  const bool shows_ramp = p->latent && inputs->kind == FK_INPUT_ramp;  // in V, which is K
  const fk_role drawn = role == FK_Q ? FK_ROLE_Q : role == FK_K && !shows_ramp ? FK_ROLE_K : FK_ROLE_V;
  // Drawing is slow, so past its first rows a long random tensor repeats runs of their values, from random places.
  enum { POOL = 1 << 14 };
  uint16_t pool[POOL];
  size_t pooled = 0;  // in 16-bit words
  const bool may_repeat = inputs->kind == FK_INPUT_random && t->dtype != FK_DTYPE_FP32 && !p->scaled_rows &&
                          t->batch * t->tokens * t->heads * t->channels > 256 * POOL;
  for (int64_t row = tokens.begin * t->heads; row < tokens.end * t->heads; row++) {
    const int64_t token = row / t->heads;
    if ((role == FK_K || role == FK_V) && !fk_key_is_used(p, s, token)) continue;
    const size_t first = row_index(trial, role, s, token, row % t->heads);
    const size_t bits = (size_t)fk_dtype_bits(t->dtype), count = (size_t)t->channels * bits / 16;
    uint16_t* const values = (uint16_t*)t->buffer.host + first * bits / 16;
    if (fk_is_narrow(t->dtype)) fk_trial_set_scales(trial, role, s, token, row % t->heads);
    if (may_repeat && pooled + count > POOL) {
      memcpy(values, pool + fk_split_mix(role, (uint64_t)row) % (pooled - count + 1), count * sizeof *values);
      continue;
    }
    for (int64_t c = 0; c < t->channels; c++) {
      const double value = fk_input_draw(inputs, drawn, token, c);
      const int64_t place = place_in_tail(trial, role, c);
      if (place >= 0) {
        fk_trial_set(&trial->tensors[FK_K_TAIL], tail_index(trial, s, token, row % t->heads, place), value);
      } else {
        fk_trial_set(t, first + (size_t)c, value / fk_trial_factor(trial, role, s, token, row % t->heads, c));
      }
    }
    if (may_repeat) memcpy(pool + pooled, values, count * sizeof *values), pooled += count;
  }
}

static void set_bias(fk_trial_tensor* t) {
  for (int64_t row = 0; row < t->tokens * t->heads; row++) {
    const size_t first = fk_trial_index(t, 0, row / t->heads, row % t->heads);
    for (int64_t key = 0; key < t->channels; key++) {
      fk_trial_set(t, first + (size_t)key, fk_bias_of(row % t->heads, row / t->heads, key));
    }
  }
}

// Keys that no query sees stay NaN.
static void draw_sequence(fk_trial* trial, const fk_sequence* s) {
  const fk_problem* p = &trial->setup.problem;
  fk_trial_tensor* t = trial->tensors;
  fk_inputs inputs = {trial->setup.kind, fk_half_dtype(p), p->head_dim, s->kv_len, (uint64_t)s->index << 48, 0};
  const fk_range queries = {0, s->q_len};
  const fk_range keys = {fk_keys_seen(p, s->q_len, s->kv_len, 0).begin,
                         s->q_len ? fk_keys_seen(p, s->q_len, s->kv_len, s->q_len - 1).end : 0};
  draw_rows(trial, FK_Q, &inputs, s, queries);
  draw_rows(trial, FK_K, &inputs, s, keys);
  draw_rows(trial, FK_V, &inputs, s, keys);
  inputs.kind = FK_INPUT_random;
  draw_rows(trial, FK_D_O, &inputs, s, queries);
  draw_rows(trial, FK_D_LSE, &inputs, s, queries);
  if (p->pass == FK_PASS_BACKWARD) draw_rows(trial, FK_O, &inputs, s, queries);
  for (int64_t head = 0; p->alibi && head < p->heads; head++) {
    fk_trial_set(&t[FK_SLOPES], fk_trial_index(&t[FK_SLOPES], s->index, 0, head),
                 ldexp(0.3, -(int)((head + s->index) % 8)));
  }
}

// Gives a backward trial its O and LSE. The backward is a function of whatever O and LSE it is given, so a large trial
// skips the reference forward: its O stays random, and its LSE is a value that no score reaches.
static fk_status add_forward(fk_trial* trial, const fk_sequence* s, int64_t head, bool is_exact, fk_head_copy* copy,
                             double* o) {
  const fk_problem* p = &trial->setup.problem;
  fk_trial_tensor* t = trial->tensors;
  if (is_exact) FK_TRY(fk_trial_copy_head(trial, s, head, copy));
  for (int64_t query = 0; query < s->q_len; query++) {
    const double lse =
        is_exact ? fk_reference_row(&copy->head, false, query, copy->weights, o) : 9 + (double)(query % 3);
    fk_trial_set(&t[FK_LSE], fk_trial_index(&t[FK_LSE], s->q_entry, s->q_start + query, head), lse);
    const size_t first = fk_trial_index(&t[FK_O], s->q_entry, s->q_start + query, head);
    for (int64_t c = 0; is_exact && c < p->v_head_dim; c++) fk_trial_set(&t[FK_O], first + (size_t)c, o[c]);
  }
  return FK_OK;
}

fk_status fk_trial_fill(fk_trial* trial) {
  const fk_problem* p = &trial->setup.problem;
  fk_trial_tensor* sinks = &trial->tensors[FK_SINKS];
  for (int64_t head = 0; p->sinks && head < p->heads; head++)
    fk_trial_set(sinks, fk_trial_index(sinks, 0, 0, head), (double)(3 - head % 4));
  fk_trial_set_descales(trial);
  set_bias(&trial->tensors[FK_BIAS]);

  const double scores = (double)p->q_len * (double)p->kv_len * (p->packed ? 1 / (double)p->batch : (double)p->batch);
  const bool is_exact = trial->setup.kind != FK_INPUT_random ||
                        scores * (double)(p->heads * (p->head_dim + p->v_head_dim)) < MOST_PRODUCTS;
  fk_head_copy copy = {0};
  double* o = malloc((size_t)p->v_head_dim * sizeof *o);
  fk_status status = o ? FK_OK : FK_NO_MEMORY();
  for (int64_t index = 0; !status && index < p->batch; index++) {
    const fk_sequence s = fk_sequence_of(p, index);
    draw_sequence(trial, &s);
    for (int64_t head = 0; !status && p->pass == FK_PASS_BACKWARD && head < p->heads; head++) {
      status = add_forward(trial, &s, head, is_exact, &copy, o);
    }
  }
  free(o);
  fk_head_copy_free(&copy);
  return status;
}
