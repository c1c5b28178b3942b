// One problem's tensors, on the host and on the device: filled, run, and compared with the reference.
// All memory that the problem does not name holds NaN, and must stay so.
#pragma once

#include "base.h"
#include "inputs.h"

typedef struct fk_trial_setup {
  fk_problem problem;
  fk_input_kind kind;
  double scale_factor;  // times the default scale
  bool scattered;       // heads before tokens, with gaps after each row, head and sequence
} fk_trial_setup;

typedef struct fk_trial_buffer {
  size_t bytes;
  void *host, *device;
} fk_trial_buffer;

typedef struct fk_trial {
  fk_trial_setup setup;
  fk_args args;
  fk_trial_buffer q, k, v, o, lse, workspace, state;
} fk_trial;

typedef struct fk_accuracy {
  double error, tolerance;  // of O, the worst element against FP64
} fk_accuracy;

// The caller destroys the trial whatever the result.
fk_status fk_trial_create(const fk_trial_setup* setup, fk_trial* trial);
void fk_trial_destroy(fk_trial* trial);

// Gives the arguments the workspace that a plan needs, and state if asked.
fk_status fk_trial_equip(fk_trial* trial, const fk_plan* plan, bool with_state);

// Poisons the results, runs once, and fetches them.
fk_status fk_trial_run(fk_trial* trial, const fk_plan* plan);

// Where a row's first element lies in one of the trial's buffers, in elements.
size_t fk_trial_index(const fk_tensor* tensor, int64_t batch, int64_t token, int64_t head);

int64_t fk_keys_seen(const fk_problem* problem, int64_t query);

// Equips the trial with state, runs it once and compares.
fk_status fk_trial_verify(fk_trial* trial, const fk_plan* plan, fk_accuracy* accuracy);

// Compares the fetched results with the reference, on all rows of a small problem and on a sample of a large one.
// Wrong results are FK_DRIVER_FAILED, with a message that says what is wrong.
fk_status fk_trial_compare(const fk_trial* trial, fk_accuracy* accuracy);
