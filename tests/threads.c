// Sixteen threads share one runtime with the JIT: they plan, run, precompile and load tables at once.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "trial.h"

enum { THREADS = 16, ROUNDS = 6 };

static fk_runtime* runtime;
static fk_plan* shared_plan;
static const char* table;
static pthread_barrier_t barrier;

static void require(fk_status status) {
  if (!status) return;
  fprintf(stderr, "%s\n", fk_last_error());
  _Exit(1);
}

static fk_problem problem_of(int kind, int64_t length) {
  return (fk_problem){sizeof(fk_problem),
                      .dtype = FK_DTYPE_FP16,
                      .head_dim = 16 + 8 * (kind / 2),
                      .heads = 2,
                      .batch = 1,
                      .q_len = length,
                      .kv_len = length,
                      .mask = kind % 2};
}

static void verify(const fk_plan* plan, fk_problem problem) {
  fk_trial trial;
  fk_accuracy accuracy;
  require(fk_trial_create(&(fk_trial_setup){problem, FK_INPUT_random, .scale_factor = 1}, &trial));
  require(fk_trial_verify(&trial, plan, &accuracy));
  fk_trial_destroy(&trial);
}

static void* work(void* argument) {
  const int thread = *(const int*)argument;
  pthread_barrier_wait(&barrier);
  for (int round = 0; round < ROUNDS; round++) {
    const fk_problem problem = problem_of((thread + round) % 4, 20 + 7 * thread + round);
    fk_plan* plan = NULL;
    if (thread % 5 == 1) require(fk_jit_precompile(runtime, &problem, 1));
    if (thread % 5 == 2) require(fk_load_tuning(runtime, table));
    require(fk_supports(runtime, &problem));
    require(fk_plan_create(runtime, &problem, &plan));
    verify(plan, problem);
    verify(shared_plan, problem_of(1, problem.q_len));
    fk_plan_destroy(plan);
  }
  return NULL;
}

static void count_line(void* lines, fk_log_level level, const char* message) {
  (void)level, (void)message;
  ++*(_Atomic int*)lines;
}

int main(int count, char** arguments) {
  if (count != 2) return fprintf(stderr, "usage: %s TABLE.tsv\n", arguments[0]), 2;
  table = arguments[1];
  _Atomic int lines = 0;
  const fk_problem bounds = problem_of(1, 200);
  require(fk_runtime_create(&runtime));
  fk_set_log(runtime, count_line, (void*)&lines);
  require(fk_jit_enable(runtime, NULL));
  require(fk_plan_create(runtime, &bounds, &shared_plan));

  pthread_t threads[THREADS];
  int numbers[THREADS];
  pthread_barrier_init(&barrier, NULL, THREADS);
  for (int i = 0; i < THREADS; i++) {
    numbers[i] = i;
    if (pthread_create(&threads[i], NULL, work, &numbers[i]) != 0) return 1;
  }
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  fk_plan_destroy(shared_plan);
  fk_runtime_destroy(runtime);
  printf("%d threads got right results, and logged %d lines\n", THREADS, lines);
  return 0;
}
