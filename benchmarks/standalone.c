// Compares a standalone folder with the runtime: the bits of their results, and their times. benchmarks/standalone.sh
// builds what it needs, and runs it.
//
//   benchmark_standalone BUNDLE STANDALONE_LIBRARY PROBLEMS.tsv
//
// Both get the same tensors, and take turns. A sample is about 2 ms of calls in a row on one stream, so it includes the
// host's time wherever the host is the slower. The exit status is 1 if any bits differ.
#include "standalone.h"

#include <math.h>
#include <time.h>

#include "measure.h"
#include "plan.h"
#include "timer.h"

enum { ROUNDS = 15, MOST_CALLS = 200 };
typedef enum side { RUNTIME, STANDALONE, SIDES } side;

typedef struct contest {
  standalone folder;
  fk_plan* plan;
  fk_trial trial;
  cu_event start, end;
} contest;

static void call(const contest* c, side which) {
  if (which == RUNTIME) {
    require_ok(fk_run(c->plan, &c->trial.args));
  } else if (c->folder.launch(&c->trial.setup.problem, &c->trial.args)) {
    require_ok(FK_FAIL(FK_INVALID, "the standalone code: %s", c->folder.last_error()));
  }
}

// A fused backward sums dQ in no fixed order, so there the reference judges dQ, and only the rest must be the same.
static bool gives_same_bits(contest* c) {
  fk_trial* trial = &c->trial;
  const int64_t device = trial->setup.problem.device;
  const bool is_fused = fk_descriptor_answers_to(c->plan->descriptor, "fused");
  uint64_t hashes[SIDES];
  for (side which = RUNTIME; which < SIDES; which++) {
    for (fk_trial_role role = trial->first_result; role < trial->end_result; role++) {
      fk_mirror* result = &trial->tensors[role].buffer;
      memset(result->host, 0xff, result->bytes);
      require_ok(fk_mirror_upload(device, result));
    }
    call(c, which);
    for (fk_trial_role role = trial->first_result; role < trial->end_result; role++) {
      require_ok(fk_mirror_download(device, &trial->tensors[role].buffer));
    }
    fk_accuracy accuracy;
    if (which == STANDALONE) require_ok(fk_trial_compare(trial, &accuracy));
    trial->first_result += is_fused;
    hashes[which] = fk_trial_hash(trial);
    trial->first_result -= is_fused;
  }
  return hashes[RUNTIME] == hashes[STANDALONE];
}

// Gives the seconds for each call, on the GPU and on the host. The GPU rests first, so that it starts equally cool.
static void sample(const contest* c, side which, int calls, double* seconds, double* host_seconds) {
  const fk_driver* driver = c->plan->driver;
  nanosleep(&(struct timespec){.tv_nsec = 16 * 1000000L}, NULL);
  call(c, which);
  require_ok(FK_DRIVER(driver, cuEventRecord, c->start, NULL));
  const double began = fk_now();
  for (int i = 0; i < calls; i++) call(c, which);
  *host_seconds = (fk_now() - began) / calls;
  float milliseconds = 0;
  require_ok(FK_DRIVER(driver, cuEventRecord, c->end, NULL));
  require_ok(FK_DRIVER(driver, cuStreamSynchronize, NULL));
  require_ok(FK_DRIVER(driver, cuEventElapsedTime, &milliseconds, c->start, c->end));
  *seconds = 1e-3 * milliseconds / calls;
}

static void print_times(const contest* c) {
  double seconds[SIDES][ROUNDS], host_seconds[SIDES][ROUNDS], median[SIDES];
  sample(c, RUNTIME, 1, seconds[0], host_seconds[0]);
  const int calls = (int)fmin(ceil(2e-3 / seconds[0][0]), MOST_CALLS);
  for (int turn = 0; turn < SIDES * ROUNDS; turn++) {
    const int round = turn / SIDES, which = (turn + round) % SIDES;
    sample(c, (side)which, calls, &seconds[which][round], &host_seconds[which][round]);
  }
  for (side which = RUNTIME; which < SIDES; which++) median[which] = fk_median(seconds[which], ROUNDS);
  printf("; %.2f us against the runtime's %.2f, %.3fx; on the host %.2f us against %.2f", 1e6 * median[STANDALONE],
         1e6 * median[RUNTIME], median[STANDALONE] / median[RUNTIME], 1e6 * fk_median(host_seconds[STANDALONE], ROUNDS),
         1e6 * fk_median(host_seconds[RUNTIME], ROUNDS));
}

static bool compare(contest* c, fk_runtime* runtime, const fk_facts* facts) {
  const fk_problem problem = fk_problem_of(facts);
  char text[FK_PROBLEM_TEXT_BYTES];
  require_ok(fk_plan_create(runtime, &problem, &c->plan));
  require_ok(fk_trial_create(&(fk_trial_setup){problem, .scale_factor = 1, .is_brief = true}, &c->trial));
  require_ok(fk_trial_equip(&c->trial, c->plan, true));
  const bool is_same = gives_same_bits(c);
  printf("%s\n  %s: %s", fk_problem_text(facts, text), fk_plan_variant(c->plan), is_same ? "same bits" : "OTHER BITS");
  if (!fk_emulating()) print_times(c);
  printf("\n");
  fk_trial_destroy(&c->trial);
  fk_plan_destroy(c->plan);
  return is_same;
}

int main(int count, char** arguments) {
  if (count != 4) return fprintf(stderr, "usage: %s BUNDLE STANDALONE_LIBRARY PROBLEMS.tsv\n", *arguments), 2;
  static contest c;
  fk_runtime* runtime = NULL;
  fk_table problems = {0};
  fk_context_scope scope;
  setvbuf(stdout, NULL, _IOLBF, 0);
  require_ok(fk_runtime_create(&runtime));
  require_ok(fk_load_bundle(runtime, arguments[1]));
  require_ok(load_standalone(arguments[2], &c.folder));
  require_ok(fk_table_load(&problems, arguments[3]));
  require_ok(fk_device_enter(0, &scope));
  require_ok(FK_DRIVER(scope.driver, cuEventCreate, &c.start, 0));
  require_ok(FK_DRIVER(scope.driver, cuEventCreate, &c.end, 0));
  bool are_same = true;
  for (size_t i = 0; i < problems.count; i++) are_same &= compare(&c, runtime, &problems.rows[i].facts);
  fk_table_free(&problems);
  fk_runtime_destroy(runtime);
  return !are_same;
}
