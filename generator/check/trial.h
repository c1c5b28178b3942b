// A trial holds one problem's tensors on the host and on the device. It fills them, runs a plan, and compares the
// results with the reference. All memory around the tensors' elements holds NaN, which a kernel must not overwrite.
#pragma once

#include "inputs.h"
#include "mirror.h"
#include "reference.h"

typedef struct fk_trial_setup {
  fk_problem problem;
  fk_input_kind kind;
  double scale_factor;    // multiplies the default softmax scale
  bool scattered;         // lays heads outside tokens, with gaps after each row, head and sequence
  bool is_brief;          // compares a tenth as many rows with the reference
  const fk_graph* graph;  // the problem's functions, if it has any
} fk_trial_setup;

// A [batch, token, head, channel] tensor, with guard elements before and after it.
typedef struct fk_trial_tensor {
  const char* name;  // NULL if the trial has no such tensor
  fk_mirror buffer;
  fk_tensor layout;
  int64_t batch, tokens, heads, channels;
  fk_dtype dtype;
} fk_trial_tensor;

// clang-format off
typedef enum fk_trial_role {
  FK_Q, FK_K, FK_V, FK_SLOPES, FK_SINKS, FK_BIAS, FK_D_O, FK_D_LSE,
  FK_Q_DESCALE, FK_K_DESCALE, FK_V_DESCALE, FK_Q_SCALES, FK_K_SCALES, FK_V_SCALES, FK_K_TAIL,
  FK_O, FK_LSE,  // the forward's results
  FK_D_Q, FK_D_K, FK_D_V, FK_D_SINKS,  // the backward's results
  FK_TRIAL_TENSORS,
} fk_trial_role;

typedef enum fk_trial_array {
  FK_Q_STARTS, FK_KV_STARTS, FK_KV_LENGTHS, FK_LEFT_PADS, FK_PAGE_TABLE, FK_ERRORS,
  FK_VALID_KEYS, FK_POSITIONS, FK_TREE, FK_MASK, FK_SEED, FK_INDICES, FK_LAYOUT, FK_BLOCK_LENGTHS,
  FK_TRIAL_ARRAYS,
} fk_trial_array;
// clang-format on

typedef struct fk_trial {
  fk_trial_setup setup;
  fk_args args;
  fk_trial_tensor tensors[FK_TRIAL_TENSORS];
  fk_trial_role first_result, end_result;
  fk_mirror arrays[FK_TRIAL_ARRAYS], workspace, state;
  fk_input inputs[FK_MAX_INPUTS];
  fk_mirror input_buffers[FK_MAX_INPUTS];
} fk_trial;

typedef struct fk_accuracy {
  double error, tolerance;  // the error against FP64, and its limit, for the result that is nearest to failing
} fk_accuracy;

// The caller destroys the trial whatever the result.
fk_status fk_trial_create(const fk_trial_setup* setup, fk_trial* trial);
void fk_trial_destroy(fk_trial* trial);

// Allocates the workspace that the plan needs, and the state if asked, and puts them in the trial's arguments.
fk_status fk_trial_equip(fk_trial* trial, const fk_plan* plan, bool with_state);

// Fills the results with NaN, or with 1 under `accumulate`; runs the plan once; and copies the results to the host.
fk_status fk_trial_run(fk_trial* trial, const fk_plan* plan);

// Compares the fetched results with the reference, on all rows of a small problem and on a sample of a large one.
// Wrong results are FK_DRIVER_FAILED, with a message that says what is wrong.
fk_status fk_trial_compare(const fk_trial* trial, fk_accuracy* accuracy);

// Equips the trial with a workspace and state, runs it once, and compares the results.
fk_status fk_trial_verify(fk_trial* trial, const fk_plan* plan, fk_accuracy* accuracy);

// Hashes the results that the latest run copied to the host.
uint64_t fk_trial_hash(const fk_trial* trial);

// ---- For filling and comparing

// Makes the features' arrays, and points the arguments at them.
fk_status fk_trial_add_arrays(fk_trial* trial);

// Allocates `mask`, and fills its host copy with what FK_PASS_PREPARE_MASK should produce, with zeros where that pass
// writes nothing.
fk_status fk_prepare_on_host(const fk_problem* problem, fk_mirror* mask);

// Returns the tensor that holds a role's elements. A latent V lies in K.
static inline fk_trial_role fk_trial_holder(const fk_trial* trial, fk_trial_role role) {
  return role == FK_V && trial->setup.problem.latent ? FK_K : role;
}

// Returns the index of a row's first element in the tensor's buffer.
size_t fk_trial_index(const fk_trial_tensor* tensor, int64_t batch, int64_t token, int64_t head);
double fk_trial_get(const fk_trial_tensor* tensor, size_t index);
void fk_trial_set(fk_trial_tensor* tensor, size_t index, double value);

// These shape and fill the scales and descales of narrow Q, K and V. fk_trial_factor returns scale * descale, by which
// a code is multiplied; it is 1 for a 16-bit tensor.
void fk_trial_shape_scales(fk_trial* trial);
void fk_trial_set_descales(fk_trial* trial);
void fk_trial_set_scales(fk_trial* trial, fk_trial_role role, const fk_sequence* sequence, int64_t token, int64_t head);
double fk_trial_factor(const fk_trial* trial, fk_trial_role role, const fk_sequence* sequence, int64_t token,
                       int64_t head, int64_t channel);

// Scaled rows have one scale for every FK_TRIAL_SCALE_BLOCK channels, and a tail of FK_TRIAL_TAIL_DIM.
enum { FK_TRIAL_SCALE_BLOCK = 64, FK_TRIAL_TAIL_DIM = 32 };

// A slot locates a token of Q, K or V: an entry of the tensor's batch axis (a page, in a paged cache), and a token in
// it.
typedef struct fk_trial_slot {
  int64_t entry, token;
} fk_trial_slot;

fk_trial_slot fk_trial_slot_of(const fk_trial* trial, fk_trial_role role, const fk_sequence* sequence, int64_t token);

// One head's tensors as the reference takes them, in memory that is reused from head to head.
typedef struct fk_head_copy {
  fk_head head;
  float* floats;
  double *doubles, *weights;  // `weights` points into `doubles`, and is scratch for fk_reference_row
} fk_head_copy;

// The copy starts zeroed, and the caller frees it whatever the result.
fk_status fk_trial_copy_head(const fk_trial* trial, const fk_sequence* sequence, int64_t head, fk_head_copy* copy);
void fk_head_copy_free(fk_head_copy* copy);

// Gives the tensors their values on the host.
fk_status fk_trial_fill(fk_trial* trial);
