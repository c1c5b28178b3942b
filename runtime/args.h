// A run's arguments: their defaults, their checks, and the facts that they give.
#pragma once

#include "plan.h"

// Copies and checks a caller's arguments, and writes the run's facts and its regions' addresses into `slots`.
fk_status fk_args_read(const fk_plan* plan, const fk_args* given, fk_args* args, int64_t* slots);

// Where this run's zeroed regions lie.
static inline char* fk_args_zeroed(const fk_plan* plan, const fk_args* args) {
  return args->state ? args->state : (char*)args->workspace + plan->layout.scratch_bytes;
}
