// `flashkiln tune` compiles candidates, searches among them for each problem, and keeps the winners in a table.
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "clock.h"
#include "save.h"
#include "search.h"
#include "timer.h"
#include "tuning.h"
#include "workload.h"

enum { BUDGET_FOR_A_PROBLEM = 50, TIMEOUT = 20 };  // seconds

typedef struct tuner {
  fk_options options;
  double start;
  fk_workload work;
  char output[FK_PATH_BYTES];
  fk_searcher searcher;
  fk_files failed;                              // the variants whose failure has been printed
  size_t current, tuned, unfinished, hopeless;  // the current problem's index, and counts of problems
  double gains;                                 // the sum of the logarithms of the speedups over the default
  size_t gain_count;
} tuner;

// ---- The table

static fk_status choose_output(tuner* t) {
  if (!t->options.output && fk_emulating() &&
      (!fk_environment("FLASHKILN_TUNING") || fk_environment_is_off("FLASHKILN_TUNING"))) {
    return FK_FAIL(FK_INVALID, "the emulator's times must not steer a GPU, so -o must say where to write the table");
  }
  FK_TRY(t->options.output ? fk_path(t->output, "%s", t->options.output) : fk_tuning_path(t->work.gpu, t->output));
  fk_table old = {0};
  const fk_status status = access(t->output, F_OK) == 0 ? fk_table_load(&old, t->output) : FK_OK;
  if (!status) fk_warn_of(&old);
  fk_table_free(&old);
  return status ? FK_FAIL(status, "the output exists, and is not a table to add to: %s", fk_last_error()) : FK_OK;
}

static fk_status keep_winner(tuner* t, const fk_facts* facts, const fk_outcome* outcome) {
  const fk_entrant* winner = outcome->winner;
  fk_table_row row = fk_row_of(facts, winner->variant->descriptor.name);
  snprintf(row.notes[FK_NOTE_microseconds], FK_NOTE_BYTES, "%.2f", 1e6 * winner->median);
  snprintf(row.notes[FK_NOTE_gpu], FK_NOTE_BYTES, "%.*s", FK_NOTE_BYTES - 1, t->work.gpu);
  snprintf(row.notes[FK_NOTE_compiler], FK_NOTE_BYTES, "%.*s", FK_NOTE_BYTES - 1,
           winner->variant->descriptor.report.compiler);
  snprintf(row.notes[FK_NOTE_code_hash], FK_NOTE_BYTES, "%016" PRIx64, fk_variant_hash(winner->variant));
  fk_say("{winner:%s} wins", row.variant);
  for (const fk_entrant* e = outcome->race.entrants; e < outcome->race.entrants + outcome->race.count; e++) {
    if (!e->is_default || !isfinite(e->median)) continue;
    snprintf(row.notes[FK_NOTE_default_microseconds], FK_NOTE_BYTES, "%.2f", 1e6 * e->median);
    fk_say(", at {gain:%.3f}x the default's speed", e->median / winner->median);
    t->gains += log(e->median / winner->median), t->gain_count++;
  }
  fk_say("%s{finished?%d}\n", outcome->finished ? "" : ", as far as the budget reached", outcome->finished);
  t->tuned++;
  return fk_save_row(t->output, &row);
}

// ---- The search

static void show_turn(void* user, const fk_entrant* entrant, double progress) {
  const tuner* t = user;
  fk_progress_show(((double)t->current + progress) / (double)t->work.problems.count, "%.0f s, problem %zu of %zu: %s",
                   fk_now() - t->start, t->current + 1, t->work.problems.count, entrant->variant->descriptor.name);
}

static void report_failure(void* user, const char* variant, const char* failure) {
  tuner* t = user;
  if (fk_files_find(&t->failed, variant)) return;
  fk_files_add(&t->failed, variant, "", 0);
  fk_progress_clear();
  fprintf(stderr, "dropped %s: %s\n", variant, failure);
}

// A problem that cannot be tuned does not stop the others.
static fk_status tune_problem(tuner* t) {
  const fk_facts facts = fk_workload_facts(&t->work, t->current);
  const fk_problem problem = fk_problem_of(&facts);
  char text[FK_PROBLEM_TEXT_BYTES];
  fk_outcome outcome;
  fk_status status = fk_search(&t->searcher, &facts, &outcome);
  fk_progress_clear();
  if (!status && !outcome.winner && outcome.finished) status = FK_FAIL(FK_UNSUPPORTED, "every candidate failed");
  t->unfinished += !status && !outcome.finished;
  if (status == FK_UNSUPPORTED || status == FK_OUT_OF_MEMORY) {
    fprintf(stderr, "cannot tune %s: %s\n", fk_problem_text(&facts, text), fk_last_error());
    fk_open_item();
    fk_say("{problem=%s}{error=%s}", text, fk_last_error());
    fk_close();
    t->hopeless++;
    status = FK_OK;
  } else if (outcome.winner) {
    fk_open_item();
    fk_say("\n{problem:%s}: {candidates:%zu} candidates\n", fk_problem_text(&facts, text), outcome.race.count);
    fk_print_chart(&outcome.race, outcome.winner, fk_count_flops(&problem));
    status = keep_winner(t, &facts, &outcome);
    fk_close();
  }
  free(outcome.race.entrants);
  return status;
}

static fk_status open_searcher(tuner* t, double budget) {
  const fk_options* options = &t->options;
  const fk_worker worker = {.bundle = &t->work.bundle,
                            .device = t->work.device.ordinal,
                            .timeout = options->timeout ? (double)options->timeout : TIMEOUT};
  t->searcher = (fk_searcher){&t->work.candidates,
                              worker,
                              .deadline = t->start + budget,
                              .exhaustive = options->exhaustive,
                              .least_gain = 1 + (double)options->least_gain / 100,
                              .on_turn = show_turn,
                              .on_failure = report_failure,
                              .user = t};
  fk_cache cache;
  char setup[2 * FK_NAME_BYTES], path[FK_PATH_BYTES] = "";
  FK_TRY(fk_cache_open(NULL, 0, &cache));
  snprintf(setup, sizeof setup, "flashkiln " FK_VERSION " on %s, driver %d", t->work.gpu, fk_driver_version());
  if (*cache.folder) FK_TRY(fk_cache_journal_path(&cache, setup, path));
  fk_journal_open(&t->searcher.journal, path, options->fresh);
  if (!t->searcher.journal.file)
    fprintf(stderr, "the cache cannot be written, so an interrupted search will start again\n");
  return FK_OK;
}

static fk_status conclude(const tuner* t) {
  fk_say(
      "\nTuned {tuned:%zu} of %zu problems in {seconds:%.0f} s, with {new_samples:%zu} new samples and "
      "{old_samples:%zu} from before",
      t->tuned, t->work.problems.count, fk_now() - t->start, t->searcher.measured, t->searcher.recalled);
  if (t->gain_count) fk_say("; the mean gain is {mean_gain:%.3f}x", exp(t->gains / (double)t->gain_count));
  fk_say(".\n%s{finished?%d}", t->unfinished ? "The budget is spent; the same command goes on from here.\n" : "",
         !t->unfinished);
  if (fk_emulating()) fk_say("These times are the emulator's, and say nothing of a GPU.\n");
  if (t->tuned) {
    fk_say("wrote {output:%s}, which %s\n", t->output,
           !t->options.output ? "new processes and `build` will use" : "FLASHKILN_TUNING or --tuning can name");
  }
  if (t->hopeless)
    return FK_FAIL(FK_DRIVER_FAILED, "%zu of %zu problems could not be tuned", t->hopeless, t->work.problems.count);
  return t->tuned ? FK_OK : FK_FAIL(FK_DRIVER_FAILED, "the budget ended before any candidate was timed");
}

static fk_status tune(tuner* t) {
  FK_TRY(fk_workload_read(&t->options, &t->work));
  FK_TRY(choose_output(t));
  const double budget =
      t->options.budget ? (double)t->options.budget : BUDGET_FOR_A_PROBLEM * (double)t->work.problems.count;
  fk_say("Tuning {problems:%zu} problem%s on {gpu:%s}, within {budget_seconds:%.0f} s\n", t->work.problems.count,
         t->work.problems.count == 1 ? "" : "s", t->work.gpu, budget);
  FK_TRY(fk_workload_compile(&t->work, t->start + budget / 2));
  FK_TRY(open_searcher(t, budget));
  fk_open_list("results");
  for (t->current = 0; t->current < t->work.problems.count; t->current++) FK_TRY(tune_problem(t));
  fk_close();
  return conclude(t);
}

fk_status fk_command_tune(const fk_options* options) {
  tuner t = {.options = *options, .start = fk_now()};
  t.options.candidates = true;
  const fk_status status = tune(&t);
  fk_worker_stop(&t.searcher.worker);
  fk_journal_close(&t.searcher.journal);
  fk_files_free(&t.failed);
  fk_workload_free(&t.work);
  return status;
}
