// Times a plan on a trial's tensors.
#pragma once

#include "driver.h"
#include "trial.h"

// One sample, in seconds a run: about 4 ms of runs after a 50 ms rest, so that a GPU which is limited by power starts
// from the same state each time. The trial's device must be current.
fk_status fk_time_plan(fk_trial* trial, const fk_plan* plan, double* seconds);

// Of the forward's two products or the backward's five, over the scores that the mask shows.
double fk_count_flops(const fk_problem* problem);

// Refuses a problem that would take the emulator minutes.
fk_status fk_check_emulable(const fk_problem* problem);
