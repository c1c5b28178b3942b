// The search for one problem's fastest variant: a race among the candidates that fit and are right.
#pragma once

#include "race.h"
#include "select.h"
#include "worker.h"

#define FK_DEFAULT_TAG "default"

typedef struct fk_searcher {
  const fk_catalog* candidates;  // with no tuning rows
  fk_worker worker;
  fk_journal journal;
  double deadline;  // on fk_now's clock
  bool exhaustive;
  size_t measured, recalled;  // counts of measurements

  void (*on_turn)(void* user, const fk_entrant* entrant, double progress);  // progress is from 0 to 1
  void (*on_failure)(void* user, const char* variant, const char* failure);
  void* user;
} fk_searcher;

typedef struct fk_outcome {
  fk_race race;              // its entrants, the fastest first; the caller frees them whatever the result
  const fk_entrant* winner;  // or NULL; it has passed every check
  bool finished;             // before the deadline
} fk_outcome;

fk_status fk_search(fk_searcher* searcher, const fk_facts* problem, fk_outcome* outcome);

// Changes whenever the variant's code or launch does.
uint64_t fk_variant_hash(const fk_variant* variant);
