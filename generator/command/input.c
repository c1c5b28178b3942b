// Turns the command's input into sources, bundles and runtimes.
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "command.h"
#include "lua_host.h"
#include "runtime.h"
#include "tuning.h"

// A file is recognised by its suffix, so that a damaged one is reported as what it is, or else by its first bytes. A
// pipe is taken to be a spec.
fk_input_type fk_input_type_of(const fk_options* options) {
  struct stat status;
  if (!options->input) return FK_NO_INPUT;
  if (stat(options->input, &status) != 0) return FK_SPEC_INPUT;
  if (!S_ISREG(status.st_mode)) return S_ISDIR(status.st_mode) ? FK_FOLDER_INPUT : FK_SPEC_INPUT;
  char head[64] = "";
  FILE* file = fopen(options->input, "rbe");
  const size_t size = file ? fread(head, 1, sizeof head - 1, file) : 0;
  if (file) fclose(file);
  const char* suffix = strrchr(options->input, '.') ? strrchr(options->input, '.') : "";
  if (!strcasecmp(suffix, ".fkb") || !strncmp(head, FK_BUNDLE_MAGIC, strlen(FK_BUNDLE_MAGIC))) return FK_BUNDLE_INPUT;
  const bool has_title = memmem(head, size, "# " FK_TABLE_TITLE, strlen("# " FK_TABLE_TITLE));
  return has_title || !strcasecmp(suffix, ".tsv") || !strcasecmp(suffix, ".csv") ? FK_TABLE_INPUT : FK_SPEC_INPUT;
}

static fk_status generate_spec(const fk_generator* generator, const char* path, fk_sources* sources) {
  fk_bytes spec;
  FK_TRY(fk_file_read(path, FK_MAX_SPEC_MIB, &spec));
  const fk_status status = fk_sources_from_spec(generator, &spec, path, sources);
  fk_bytes_free(&spec);
  for (size_t i = 0; i < sources->notice_count; i++) fprintf(stderr, "skipped %s\n", sources->notices[i].data);
  return status;
}

void fk_warn_of(const fk_table* table) {
  if (*table->warning) fprintf(stderr, "warning: %s\n", table->warning);
}

// The table's own rows go into the bundle too, so that the bundle selects the variants that the rows name.
static fk_status generate_table(const fk_generator* generator, const char* path, fk_table* tuning,
                                fk_sources* sources) {
  fk_table rows = {0};
  fk_status status = fk_table_load(&rows, path);
  if (!status && !rows.count) status = FK_FAIL(FK_INVALID, "%s has no rows", path);
  if (!status) status = fk_sources_from_rows(generator, &rows, sources);
  for (size_t i = 0; i < sources->notice_count; i++) fprintf(stderr, "warning: %s\n", sources->notices[i].data);
  if (!status) status = fk_table_join(tuning, &rows);
  fk_table_free(&rows);
  return status;
}

static fk_status generate(const fk_options* options, const fk_facts* facts, fk_table* tuning, fk_sources* sources) {
  const fk_generator generator = {options->overrides, options->target, tuning, options->candidates,
                                  options->problem.device};
  if (!options->candidates) FK_TRY(fk_tuning_load_all(options->overrides, tuning));
  if (options->tuning) FK_TRY(fk_table_load(tuning, options->tuning));
  switch (fk_input_type_of(options)) {
    case FK_NO_INPUT:
      return fk_sources_from_facts(&generator, facts, 1, sources);
    case FK_SPEC_INPUT:
      return generate_spec(&generator, options->input, sources);
    case FK_TABLE_INPUT:
      return generate_table(&generator, options->input, tuning, sources);
    case FK_FOLDER_INPUT:
      return fk_sources_from_folder(options->input, sources);
    case FK_BUNDLE_INPUT:
      break;
  }
  return FK_FAIL(FK_INVALID, "%s is a bundle; a spec is needed", options->input);
}

fk_status fk_input_sources(const fk_options* options, const fk_facts* facts, fk_sources* sources) {
  *sources = (fk_sources){0};
  fk_table tuning = {0};
  fk_status status = generate(options, facts, &tuning, sources);
  fk_warn_of(&tuning);
  if (!status) status = fk_sources_add_rows(sources, &tuning);
  fk_table_free(&tuning);
  return status;
}

fk_status fk_input_regenerate(const fk_options* options, const fk_variants* variants, fk_sources* sources) {
  for (size_t i = 0; i < variants->count && fk_emulating(); i++) {
    if (variants->items[i]->code_kind == FK_SECTION_EMULATOR_CODE) continue;
    const fk_descriptor* d = &variants->items[i]->descriptor;
    fk_facts facts = {.variant = d->name, .graph = d->graph ? d->graph->text : NULL};
    for (size_t j = 0; j < d->match_count; j++) facts.value[d->matches[j].fact] = d->matches[j].value;
    FK_TRY(fk_sources_from_facts(&(fk_generator){.overrides = options->overrides}, &facts, 1, sources));
  }
  if (sources->files.count)
    fprintf(stderr, "the emulator cannot run cubins: using source generated from their names\n");
  return FK_OK;
}

typedef struct progress {
  const fk_build_options* order;
  size_t done, total;
} progress;

static double count_and_rank(void* user, const fk_descriptor* descriptor) {
  progress* p = user;
  const double rank = p->order && p->order->rank ? p->order->rank(p->order->user, descriptor) : 0;
  p->total += rank >= 0;
  return rank;
}

static void show_progress(void* user, const fk_build_event* event) {
  progress* p = user;
  p->done++;
  fk_progress_clear();
  if (event->failure) {
    fprintf(stderr, "dropped %s: %.600s\n", event->variant, event->failure);
  } else if (fk_logs()) {
    fprintf(stderr, "%s %s in %.2f s\n", event->cached ? "read from the cache" : "compiled", event->variant,
            event->seconds);
  }
  fk_progress_show((double)p->done / (double)p->total, "compiled %zu of %zu", p->done, p->total);
}

fk_status fk_input_compile(const fk_options* options, const fk_sources* sources, bool to_run,
                           const fk_build_options* order, fk_bytes* bundle) {
  const fk_toolchain toolchain = {options->nvcc ? fk_nvcc_find : fk_nvrtc_find, NULL, to_run ? fk_driver_version() : 0,
                                  options->line_info};
  fk_cache cache;
  if (to_run) FK_TRY(fk_cache_open(NULL, 0, &cache));
  progress p = {.order = order};
  const fk_build_options build = {
      &toolchain,          to_run ? &cache : NULL,     options->jobs, show_progress, count_and_rank, &p,
      options->candidates, order ? order->deadline : 0};
  const fk_status status = fk_build(sources, &build, bundle);
  fk_progress_clear();
  if (status || bundle->size > FK_BUNDLE_HEADER_BYTES) return status;
  fk_bytes_free(bundle);
  return FK_FAIL(FK_COMPILE_FAILED, "no candidate compiles");
}

static void print_log(void* user, fk_log_level level, const char* message) {
  (void)user, (void)level;
  fprintf(stderr, "%s\n", message);
}

static fk_status find_sources(const fk_options* options, const fk_facts* facts, fk_runtime* runtime,
                              fk_sources* sources) {
  if (fk_input_type_of(options) != FK_BUNDLE_INPUT) return fk_input_sources(options, facts, sources);
  FK_TRY(fk_load_bundle(runtime, options->input));
  if (options->tuning) FK_TRY(fk_load_tuning(runtime, options->tuning));
  fk_warn_of(&runtime->catalog.tuning);
  return fk_input_regenerate(options, &runtime->catalog.variants, sources);
}

fk_status fk_input_load(const fk_options* options, const fk_facts* facts, fk_runtime** runtime) {
  FK_TRY(fk_runtime_create(runtime));
  if (fk_logs()) fk_set_log(*runtime, print_log, NULL);
  fk_sources sources = {0};
  fk_bytes bundle = {0};
  fk_status status = find_sources(options, facts, *runtime, &sources);
  if (!status && sources.files.count) status = fk_input_compile(options, &sources, true, NULL, &bundle);
  if (!status && bundle.data) status = fk_load_bundle_memory(*runtime, bundle.data, bundle.size);
  fk_bytes_free(&bundle);
  fk_sources_free(&sources);
  return status;
}
