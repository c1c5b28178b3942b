// A race finds the fastest of several variants. Each round times every entrant once, and drops those that are behind.
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum { FK_RACE_ROUNDS = 7 };

typedef struct fk_entrant {
  const struct fk_variant* variant;
  bool is_default;  // the default is never dropped, and wins unless another is clearly faster
  bool dropped, failed;
  int rounds;
  double samples[FK_RACE_ROUNDS], median;  // in seconds
} fk_entrant;

typedef enum fk_turn { FK_TURN_DONE, FK_TURN_FAILED, FK_TURN_STOP } fk_turn;

typedef struct fk_race {
  fk_entrant* entrants;  // the most promising first
  size_t count;
  bool exhaustive;    // no entrant is dropped
  double least_gain;  // the speedup over the default, such as 1.03, that another entrant must exceed to win

  // This callback takes the entrant's next sample, or reports that the entrant failed or that the race must stop.
  fk_turn (*time)(void* user, const fk_entrant* entrant, double* seconds);
  void* user;
} fk_race;

// Runs the rounds that are left, and returns whether the race reached its end. If the caller then marks the winner as
// failed, it may run the race again to find another.
bool fk_race_run(fk_race* race);

// Sorts the entrants, the fastest first, and returns the winner, or NULL if none was timed.
fk_entrant* fk_race_judge(fk_race* race);
