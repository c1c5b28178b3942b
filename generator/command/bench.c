// `flashkiln bench` times a problem on each variant that fits it. The variants are interleaved in rounds, each sample
// starts after a rest, and the median counts.
#include <stdlib.h>
#include <string.h>

#include "clock.h"
#include "command.h"
#include "plan.h"
#include "runtime.h"
#include "timer.h"

enum { ROUNDS = 5 };

typedef struct contender {
  fk_plan* plan;
  fk_accuracy accuracy;
  double seconds[ROUNDS], median;
} contender;

typedef struct bench {
  fk_problem problem;
  fk_device device;
  fk_runtime* runtime;
  fk_plan* chosen;
  fk_trial trial;
  contender* contenders;
  size_t count;
} bench;

static fk_status enter_contender(bench* b, const char* variant) {
  fk_problem forced = b->problem;
  forced.variant = variant;
  if (fk_supports(b->runtime, &forced)) return FK_OK;
  contender* c = FK_PUSH(b->contenders, b->count);
  if (!c) return FK_NO_MEMORY();
  FK_TRY(fk_plan_create(b->runtime, &forced, &c->plan));
  const fk_status status = fk_trial_verify(&b->trial, c->plan, &c->accuracy);
  return status ? FK_FAIL(status, "%s is wrong: %s", variant, fk_last_error()) : FK_OK;
}

static fk_status time_contenders(bench* b) {
  for (int round = 0; round < ROUNDS; round++) {
    for (contender* c = b->contenders; c < b->contenders + b->count; c++) {
      FK_TRY(fk_time_plan(&b->trial, c->plan, &c->seconds[round]));
    }
  }
  for (size_t i = 0; i < b->count; i++) b->contenders[i].median = fk_median(b->contenders[i].seconds, ROUNDS);
  return FK_OK;
}

static fk_status find_peak(const bench* b, const fk_options* options, double* flops_per_second) {
  fk_target target;
  int kilohertz = 0;
  FK_TRY(fk_target_find(options, "native", &target));
  FK_TRY(FK_DRIVER(b->device.driver, cuDeviceGetAttribute, &kilohertz, CU_DEVICE_CLOCK_KHZ, b->device.handle));
  *flops_per_second = 1e3 * kilohertz * (double)(fk_flops_per_cycle(&target, &b->device) * b->device.sm_count);
  fk_say("Peak: {peak_tflops:%.0f} TFLOP/s, at the GPU's highest clock of {megahertz:%d} MHz\n",
         *flops_per_second / 1e12, kilohertz / 1000);
  return FK_OK;
}

static fk_status report(const bench* b, const fk_options* options) {
  double peak = 0;
  if (!fk_emulating()) FK_TRY(find_peak(b, options, &peak));
  const int width = fk_name_width(&b->runtime->catalog.variants);
  const double flops = fk_count_flops(&b->problem);
  fk_say("  %-*s  error vs FP64  tolerance%s\n", width, "variant", peak ? "  microseconds  TFLOP/s  of peak" : "");
  fk_open_list("variants");
  for (const contender* c = b->contenders; c < b->contenders + b->count; c++) {
    const char* name = fk_plan_variant(c->plan);
    const bool chosen = strcmp(name, fk_plan_variant(b->chosen)) == 0;
    fk_open_item();
    fk_say("%s {variant:%-*s}{chosen?%d}  {max_error:%13.2e}  {tolerance:%9.2e}", chosen ? "*" : " ", width, name,
           chosen, c->accuracy.error, c->accuracy.tolerance);
    if (peak) {
      fk_say("  {microseconds:%12.1f}  {tflops:%7.1f}  {percent_of_peak:%6.1f}%%", 1e6 * c->median,
             flops / c->median / 1e12, 100 * flops / c->median / peak);
    }
    fk_say("\n");
    fk_close();
  }
  fk_close();
  fk_say("* is the runtime's choice.%s\n", peak ? "" : " Nothing was timed: the emulator shows results, not speed.");
  return FK_OK;
}

static fk_status run_bench(bench* b, const fk_options* options) {
  const fk_facts facts = fk_facts_of(&b->problem, &b->device);
  FK_TRY(fk_input_load(options, &facts, &b->runtime));
  FK_TRY(fk_plan_create(b->runtime, &b->problem, &b->chosen));
  char name[FK_NAME_BYTES], problem[FK_PROBLEM_TEXT_BYTES];
  fk_device_name(&b->device, name);
  fk_say("On {gpu:%s}: {problem:%s}\n", name, fk_problem_text(&facts, problem));
  FK_TRY(fk_check_emulable(&b->problem));

  const fk_graph* graph = fk_runtime_graph(b->runtime, b->problem.functions);
  FK_TRY(fk_trial_create(&(fk_trial_setup){b->problem, options->inputs, .scale_factor = 1, .graph = graph}, &b->trial));
  for (size_t i = 0; i < b->runtime->catalog.variants.count; i++) {
    const fk_descriptor* d = &b->runtime->catalog.variants.items[i]->descriptor;
    if (fk_needs_row(d, &facts) && d != b->chosen->descriptor) continue;  // it might hang
    if (!b->problem.variant || fk_descriptor_answers_to(d, b->problem.variant)) FK_TRY(enter_contender(b, d->name));
  }
  if (!fk_emulating()) FK_TRY(time_contenders(b));
  return report(b, options);
}

fk_status fk_command_bench(const fk_options* options) {
  bench b = {0};
  fk_context_scope scope;
  FK_TRY(fk_options_problem(options, &b.problem));
  FK_TRY(fk_device_open(b.problem.device, &b.device));
  FK_TRY(fk_device_enter(b.problem.device, &scope));
  const fk_status status = run_bench(&b, options);
  for (size_t i = 0; i < b.count; i++) fk_plan_destroy(b.contenders[i].plan);
  free(b.contenders);
  fk_trial_destroy(&b.trial);
  fk_plan_destroy(b.chosen);
  fk_runtime_destroy(b.runtime);
  return fk_context_leave(&scope, status);
}
