#include "race.h"
#include "unit.h"

enum { ENTRANTS = 32 };

// An entrant's `variant` points at its true time.
typedef struct track {
  uint64_t seed;
  double truth[ENTRANTS];
  fk_entrant entrants[ENTRANTS];
  int turns, most_turns;
  const double* broken;
} track;

static const double* truth_of(const fk_entrant* entrant) { return (const double*)entrant->variant; }
static double uniform(track* t) { return (double)(next_random(&t->seed) % 10000) / 10000; }

// Noise of 0.4%, and now and then a disturbance of up to 15%.
static fk_turn take_turn(void* user, const fk_entrant* entrant, double* seconds) {
  track* t = user;
  if (t->turns == t->most_turns) return FK_TURN_STOP;
  t->turns++;
  *seconds = *truth_of(entrant) * (1 + 0.004 * uniform(t) + (uniform(t) < 0.03 ? 0.15 * uniform(t) : 0));
  return truth_of(entrant) == t->broken ? FK_TURN_FAILED : FK_TURN_DONE;
}

// Times are from 1 to 1.6. The first entrant is the default, and the last is the fastest.
static fk_race line_up(track* t, uint64_t seed) {
  *t = (track){.seed = seed, .most_turns = -1};
  for (int i = 0; i < ENTRANTS; i++) {
    t->truth[i] = i == ENTRANTS - 1 ? 1 : 1 + 0.6 * uniform(t);
    t->entrants[i] = (fk_entrant){(const struct fk_variant*)&t->truth[i], .is_default = i == 0};
  }
  return (fk_race){t->entrants, ENTRANTS, .time = take_turn, .user = t};
}

TEST(dropping_losers_saves_most_turns_and_loses_under_two_percent) {
  for (uint64_t seed = 0; seed < 500; seed++) {
    track t;
    fk_race race = line_up(&t, seed);
    assert_true(fk_race_run(&race));
    assert_true(*truth_of(fk_race_judge(&race)) < 1.02);
    assert_true(t.turns < ENTRANTS * FK_RACE_ROUNDS / 2);
  }
}

TEST(an_exhaustive_race_drops_nobody) {
  track t;
  fk_race race = line_up(&t, 1);
  race.exhaustive = true;
  assert_true(fk_race_run(&race));
  assert_int_equal(t.turns, ENTRANTS * FK_RACE_ROUNDS);
}

// The fastest entrant takes a time of 1.
static bool default_wins(uint64_t seed, double default_time, double least_gain) {
  track t;
  fk_race race = line_up(&t, seed);
  t.truth[0] = default_time, race.least_gain = least_gain;
  fk_race_run(&race);
  return fk_race_judge(&race)->is_default;
}

TEST(the_default_wins_a_tie) {
  for (uint64_t seed = 0; seed < 50; seed++) assert_true(default_wins(seed, 1.001, 0));
}

TEST(the_default_loses_only_to_more_than_the_least_gain) {
  for (uint64_t seed = 0; seed < 50; seed++) {
    assert_false(default_wins(seed, 1.05, 1.03));
    assert_true(default_wins(seed, 1.05, 1.07));
  }
}

TEST(a_race_goes_on_after_a_stop_and_after_its_winner_fails) {
  track t;
  fk_race race = line_up(&t, 2);
  t.truth[3] = 0.2, t.truth[5] = 0.5, t.broken = &t.truth[3], t.most_turns = 10;
  assert_false(fk_race_run(&race));
  assert_ptr_equal(truth_of(fk_race_judge(&race)), &t.truth[5]);
  t.most_turns = -1;
  assert_true(fk_race_run(&race));
  fk_race_judge(&race)->failed = true;
  assert_true(fk_race_run(&race));
  const fk_entrant* second = fk_race_judge(&race);
  assert_true(*truth_of(second) >= 1 && *truth_of(second) < 1.02 && second->rounds >= 3);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(dropping_losers_saves_most_turns_and_loses_under_two_percent),
      cmocka_unit_test(an_exhaustive_race_drops_nobody),
      cmocka_unit_test(the_default_wins_a_tie),
      cmocka_unit_test(the_default_loses_only_to_more_than_the_least_gain),
      cmocka_unit_test(a_race_goes_on_after_a_stop_and_after_its_winner_fails),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
