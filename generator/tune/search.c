// Runs one problem's race through the journal and the worker, and verifies the winner.
#include "search.h"

#include <stdlib.h>

#include "clock.h"
#include "hash.h"

typedef struct search {
  fk_searcher* searcher;
  const fk_facts* problem;
  const fk_race* race;
  fk_status status;  // the error that stopped the race; FK_OK if the deadline did
} search;

uint64_t fk_variant_hash(const fk_variant* variant) {
  return XXH64(variant->code, variant->code_bytes,
               XXH64(variant->descriptor.text, strlen(variant->descriptor.text), 0));
}

// Takes a measurement from the journal, or else from the worker. A failure is tried again if the timeout has grown.
static fk_turn measure(search* s, const fk_entrant* entrant, fk_task_kind kind, bool heeds_deadline, double* seconds) {
  fk_searcher* searcher = s->searcher;
  fk_task task = {.kind = kind};
  if (kind > FK_TASK_PREPARE) memcpy(task.problem, s->problem->value, sizeof task.problem);
  snprintf(task.variant, sizeof task.variant, "%s", entrant->variant->descriptor.name);
  const uint64_t round = kind == FK_TASK_TIME ? (uint64_t)entrant->rounds : 0;
  const uint64_t key = XXH64(&task, sizeof task, fk_variant_hash(entrant->variant) + round);

  fk_measurement found;
  if (fk_journal_find(&searcher->journal, key, &found) &&
      !(*found.failure && found.seconds < searcher->worker.timeout)) {
    searcher->recalled += kind == FK_TASK_TIME;
  } else {
    if (heeds_deadline && fk_now() > searcher->deadline) return FK_TURN_STOP;
    s->status = fk_worker_do(&searcher->worker, &task, &found);
    if (s->status) return FK_TURN_STOP;
    fk_journal_add(&searcher->journal, key, &found);
    searcher->measured += kind == FK_TASK_TIME;
  }
  *seconds = found.seconds;
  if (*found.failure) searcher->on_failure(searcher->user, task.variant, found.failure);
  return *found.failure ? FK_TURN_FAILED : FK_TURN_DONE;
}

// Estimates the race's progress from 0 to 1, assuming that each round has half the entrants of the one before.
static double progress_at(const search* s, const fk_entrant* entrant) {
  const double place = (double)(entrant - s->race->entrants) / (double)s->race->count;
  return 1 - (1 - place / 2) / (1 << entrant->rounds);
}

static fk_turn take_turn(void* user, const fk_entrant* entrant, double* seconds) {
  search* s = user;
  s->searcher->on_turn(s->searcher->user, entrant, progress_at(s, entrant));
  const fk_turn checked = entrant->rounds ? FK_TURN_DONE : measure(s, entrant, FK_TASK_QUICK_CHECK, true, seconds);
  return checked == FK_TURN_DONE ? measure(s, entrant, FK_TASK_TIME, true, seconds) : checked;
}

static fk_turn verify(search* s, const fk_entrant* winner) {
  double unused = 0;
  s->searcher->on_turn(s->searcher->user, winner, 1);
  const fk_turn checked = measure(s, winner, FK_TASK_FULL_CHECK, false, &unused);
  return checked == FK_TURN_DONE ? measure(s, winner, FK_TASK_VERIFY, false, &unused) : checked;
}

static int compare_promise(const void* first, const void* second) {
  const fk_entrant *a = first, *b = second;
  return a->is_default != b->is_default ? b->is_default - a->is_default
                                        : (a->median > b->median) - (a->median < b->median);
}

// Until the race, an entrant's `median` holds its estimated cost.
static fk_status enter_candidates(const fk_catalog* candidates, const fk_facts* problem, fk_race* race) {
  fk_choice usual;
  fk_facts by_default = *problem;
  by_default.variant = FK_DEFAULT_TAG;
  const fk_status selected = fk_select(candidates, problem, &usual);  // which fails if only unproven variants fit
  if (!selected) fk_select(candidates, &by_default, &usual);

  size_t cursor = 0;
  for (const fk_variant* variant; (variant = fk_catalog_next(candidates, problem, &cursor));) {
    int64_t cost = 0;
    if (fk_judge(&variant->descriptor, problem, &cost)) continue;
    if (variant != usual.variant && fk_report_is_poor(&variant->descriptor.report)) continue;
    fk_entrant* entrant = FK_PUSH(race->entrants, race->count);
    if (!entrant) return FK_NO_MEMORY();
    *entrant = (fk_entrant){variant, variant == usual.variant, .median = (double)cost};
  }
  if (!race->count && selected) return fk_select(candidates, problem, &usual);
  if (!race->count) return FK_FAIL(FK_UNSUPPORTED, "every candidate that fits spills or is serialised");
  qsort(race->entrants, race->count, sizeof *race->entrants, compare_promise);
  return FK_OK;
}

fk_status fk_search(fk_searcher* searcher, const fk_facts* problem, fk_outcome* outcome) {
  search s = {searcher, problem, &outcome->race, FK_OK};
  *outcome =
      (fk_outcome){.race = {.exhaustive = searcher->exhaustive, .least_gain = searcher->least_gain, .time = take_turn}};
  FK_TRY(enter_candidates(searcher->candidates, problem, &outcome->race));
  outcome->race.user = &s;
  while (!s.status) {
    outcome->finished = fk_race_run(&outcome->race);
    fk_entrant* winner = s.status ? NULL : fk_race_judge(&outcome->race);
    if (!winner) break;
    winner->failed = verify(&s, winner) != FK_TURN_DONE;
    if (winner->failed) continue;
    outcome->winner = winner;
    break;
  }
  outcome->race.user = NULL;
  return s.status;
}
