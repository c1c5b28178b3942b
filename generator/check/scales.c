// The scales and descales of a trial's narrow tensors. They differ from block to block and from head to head, and those
// that nothing uses stay NaN.
#include <math.h>

#include "trial.h"

// Block scales are single bytes, so their tensor is declared as E4M3 even where they are UE8M0.
void fk_trial_shape_scales(fk_trial* trial) {
  const fk_problem* p = &trial->setup.problem;
  if (p->scaled_rows) {
    fk_trial_tensor* scales = &trial->tensors[FK_K_SCALES];
    *scales = trial->tensors[FK_K], scales->name = "the scales", scales->channels /= FK_TRIAL_SCALE_BLOCK;
    scales->dtype = trial->setup.scattered ? FK_DTYPE_E4M3 : FK_DTYPE_FP32;
    return;
  }
  const int64_t sequences = p->packed && !p->cached ? p->batch : 0;
  for (fk_trial_role role = FK_Q; role <= FK_V; role++) {
    const fk_trial_tensor* codes = &trial->tensors[fk_trial_holder(trial, role)];
    const int block = fk_scale_block(codes->dtype);
    if (!fk_is_narrow(codes->dtype)) continue;
    trial->tensors[FK_Q_DESCALE + role] =
        (fk_trial_tensor){"a descale", {0}, {0}, p->batch, 1, p->kv_heads, 1, FK_DTYPE_FP32};
    if (!fk_has_scales(codes->dtype)) continue;
    fk_trial_tensor* scales = &trial->tensors[FK_Q_SCALES + role];
    *scales = *codes, scales->name = "the scales", scales->dtype = block ? FK_DTYPE_E4M3 : FK_DTYPE_FP32;
    if (block && role == FK_V) {
      scales->tokens = codes->tokens / block + 1 + sequences;
    } else {
      scales->channels = block ? codes->channels / block : 1;
      if (!block && role == FK_K) scales->tokens = 4 * (codes->tokens / 64 + 1 + sequences);
    }
  }
}

static size_t scale_index(const fk_trial* trial, fk_trial_role role, const fk_sequence* s, int64_t token, int64_t head,
                          int64_t channel) {
  const fk_problem* p = &trial->setup.problem;
  const fk_trial_tensor* scales = &trial->tensors[FK_Q_SCALES + role];
  const fk_trial_slot slot = fk_trial_slot_of(trial, role, s, token);
  const int64_t block = fk_scale_block(trial->tensors[role].dtype), keys = block ? block : 64;
  const int64_t key_block = p->packed && !p->cached ? s->kv_start / keys + s->index + token / keys : slot.token / keys;
  if (role == FK_V) return fk_trial_index(scales, slot.entry, key_block, head) + (size_t)channel;
  if (block) return fk_trial_index(scales, slot.entry, slot.token, head) + (size_t)(channel / block);
  return fk_trial_index(scales, slot.entry, role == FK_K ? 4 * key_block + token % 8 / 2 : slot.token, head);
}

static size_t descale_index(const fk_trial* trial, fk_trial_role role, const fk_sequence* s, int64_t head) {
  const fk_problem* p = &trial->setup.problem;
  return fk_trial_index(&trial->tensors[FK_Q_DESCALE + role], s->index, 0,
                        role == FK_Q ? head / (p->heads / p->kv_heads) : head);
}

// The scales of scaled rows are powers of 2, so that the kernels unpack them exactly, as the bounds assume.
static int row_exponent(const fk_trial* trial, const fk_sequence* s, int64_t token, int64_t head, int64_t channel,
                        size_t* index) {
  const fk_trial_slot slot = fk_trial_slot_of(trial, FK_K, s, token);
  *index = fk_trial_index(&trial->tensors[FK_K_SCALES], slot.entry, slot.token, head);
  *index += (size_t)(channel / FK_TRIAL_SCALE_BLOCK);
  return -(int)(fk_split_mix(0, *index) % 4);
}

static void set_row_scales(fk_trial* trial, const fk_sequence* s, int64_t token, int64_t head) {
  fk_trial_tensor* scales = &trial->tensors[FK_K_SCALES];
  for (int64_t channel = 0; channel < trial->setup.problem.head_dim; channel += FK_TRIAL_SCALE_BLOCK) {
    size_t index = 0;
    const int exponent = row_exponent(trial, s, token, head, channel, &index);
    if (scales->dtype == FK_DTYPE_FP32) {
      fk_trial_set(scales, index, ldexp(1, exponent));
    } else {
      ((uint8_t*)scales->buffer.host)[index] = (uint8_t)(127 + exponent);
    }
  }
}

void fk_trial_set_scales(fk_trial* trial, fk_trial_role role, const fk_sequence* s, int64_t token, int64_t head) {
  const fk_trial_tensor* codes = &trial->tensors[role];
  fk_trial_tensor* scales = &trial->tensors[FK_Q_SCALES + role];
  if (trial->setup.problem.scaled_rows) {
    set_row_scales(trial, s, token, head);
    return;
  }
  for (int64_t channel = 0; scales->name && channel < codes->channels; channel += role == FK_V ? 1 : 16) {
    const size_t index = scale_index(trial, role, s, token, head, channel);
    const uint64_t drawn = fk_split_mix(role, index);
    if (codes->dtype == FK_DTYPE_MXFP8) {
      ((uint8_t*)scales->buffer.host)[index] = (uint8_t)(120 + drawn % 8);
    } else {
      fk_trial_set(scales, index, exp2((double)(drawn % 16) / 8) * (codes->dtype == FK_DTYPE_INT8 ? 0.02 : 0.4));
    }
  }
}

void fk_trial_set_descales(fk_trial* trial) {
  for (fk_trial_role role = FK_Q_DESCALE; role <= FK_V_DESCALE; role++) {
    fk_trial_tensor* t = &trial->tensors[role];
    for (int64_t i = 0; t->name && i < t->batch * t->heads; i++) {
      const double descale = 0.5 + (double)(fk_split_mix(role, (uint64_t)i) % 8) / 8;
      fk_trial_set(t, fk_trial_index(t, i / t->heads, 0, i % t->heads), descale);
    }
  }
}

double fk_trial_factor(const fk_trial* trial, fk_trial_role role, const fk_sequence* s, int64_t token, int64_t head,
                       int64_t channel) {
  if (!fk_is_narrow(trial->tensors[fk_trial_holder(trial, role)].dtype)) return 1;
  size_t unused = 0;
  if (trial->setup.problem.scaled_rows) return ldexp(1, row_exponent(trial, s, token, head, channel, &unused));
  const fk_trial_tensor* scales = &trial->tensors[FK_Q_SCALES + role];
  const double descale = fk_trial_get(&trial->tensors[FK_Q_DESCALE + role], descale_index(trial, role, s, head));
  if (!scales->name) return descale;
  const size_t index = scale_index(trial, role, s, token, head, channel);
  if (trial->tensors[role].dtype != FK_DTYPE_MXFP8) return descale * fk_trial_get(scales, index);
  const int byte = ((const uint8_t*)scales->buffer.host)[index];
  return byte == 0xff ? NAN : ldexp(descale, byte - 127);
}
