// Reads a run's fk_args: fills in defaults, checks the fields, and turns them into facts (see facts.h).
#pragma once

#include "plan.h"

// Copies and checks a caller's arguments, and writes the run's facts and its regions' addresses into `slots`.
fk_status fk_args_read(const fk_plan* plan, const fk_args* given, fk_args* args, int64_t* slots);

// Returns where this run's zeroed regions start: in the caller's state, or else after the workspace's scratch.
static inline char* fk_args_zeroed(const fk_plan* plan, const fk_args* args) {
  return args->state ? (char*)args->state : (char*)args->workspace + plan->layout.scratch_bytes;
}
