// Searches for one problem's fastest variant, by a race among the candidates that fit it and give correct results.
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
  double least_gain;          // as in fk_race
  size_t measured, recalled;  // how many samples were newly taken, and how many came from the journal

  void (*on_turn)(void* user, const fk_entrant* entrant, double progress);  // progress is from 0 to 1
  void (*on_failure)(void* user, const char* variant, const char* failure);
  void* user;
} fk_searcher;

typedef struct fk_outcome {
  fk_race race;              // with its entrants sorted, the fastest first; the caller always frees them
  const fk_entrant* winner;  // the fastest entrant that passed every check, or NULL
  bool finished;             // the race ended before the deadline
} fk_outcome;

fk_status fk_search(fk_searcher* searcher, const fk_facts* problem, fk_outcome* outcome);

// Returns a hash that changes whenever the variant's code or descriptor does.
uint64_t fk_variant_hash(const fk_variant* variant);
