// Runs a race's rounds, drops the slow entrants after each, and picks the winner by median time.
#include "race.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "clock.h"

// These are the ratios by which an entrant may trail the leader after each round. Noise only ever adds time, so
// entrants are compared by their best samples. The first margin is wide, so that one sample drops only the hopeless.
static const double MARGINS[FK_RACE_ROUNDS] = {1.25, 1.08, 1.05, 1.03, 1.02, 1.02, 1.02};

enum { SOUND_ROUNDS = 3 };  // a median of this many rounds or more is trusted

static double best_sample(const fk_entrant* entrant, int rounds) {
  double best = INFINITY;
  for (int i = 0; i < rounds && i < entrant->rounds && !entrant->failed; i++) best = fmin(best, entrant->samples[i]);
  return best;
}

// Drops the entrants that trail by more than this round's margin, and returns how many are left.
static size_t drop_losers(fk_race* race, int round) {
  fk_entrant* const end = race->entrants + race->count;
  double lead = INFINITY;
  size_t left = 0;
  for (fk_entrant* e = race->entrants; e < end; e++) lead = fmin(lead, best_sample(e, round + 1));
  for (fk_entrant* e = race->entrants; e < end; e++) {
    e->dropped |= !race->exhaustive && !e->is_default && best_sample(e, round + 1) > MARGINS[round] * lead;
    left += !e->dropped && !e->failed;
  }
  return left;
}

bool fk_race_run(fk_race* race) {
  fk_entrant* const end = race->entrants + race->count;
  for (fk_entrant* e = race->entrants; e < end; e++) e->dropped = false;
  for (int round = 0; round < FK_RACE_ROUNDS; round++) {
    for (fk_entrant* e = race->entrants; e < end; e++) {
      if (e->dropped || e->failed || e->rounds > round) continue;
      const fk_turn turn = race->time(race->user, e, &e->samples[round]);
      if (turn == FK_TURN_STOP) return false;
      e->failed = turn == FK_TURN_FAILED;
      e->rounds += !e->failed;
    }
    if (drop_losers(race, round) <= 1 && round + 1 >= SOUND_ROUNDS) break;
  }
  return true;
}

static int compare_medians(const void* first, const void* second) {
  const fk_entrant *a = first, *b = second;
  return (a->median > b->median) - (a->median < b->median);
}

fk_entrant* fk_race_judge(fk_race* race) {
  fk_entrant *const end = race->entrants + race->count, *winner = NULL, *usual = NULL;
  for (fk_entrant* e = race->entrants; e < end; e++) {
    double sorted[FK_RACE_ROUNDS];
    memcpy(sorted, e->samples, sizeof sorted);
    e->median = e->rounds && !e->failed ? fk_median(sorted, (size_t)e->rounds) : INFINITY;
  }
  qsort(race->entrants, race->count, sizeof *end, compare_medians);
  for (fk_entrant* e = race->entrants; e < end && isfinite(e->median); e++) {
    if (!winner && !e->dropped) winner = e;
    if (e->is_default) usual = e;
  }
  if (!winner || !usual) return winner;
  const double noise = winner->rounds >= SOUND_ROUNDS ? 1.005 : 1.03;
  return usual->median <= fmax(noise, race->least_gain) * winner->median ? usual : winner;
}
