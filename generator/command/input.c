// Turns the command's input into sources, bundles and runtimes.
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cache.h"
#include "command.h"
#include "runtime.h"

static bool input_is(const fk_options* options, mode_t type) {
  struct stat status;
  return options->input && stat(options->input, &status) == 0 && (status.st_mode & S_IFMT) == type;
}

// By its name, so that a damaged bundle is reported as one; or else by its first bytes.
bool fk_input_is_bundle(const fk_options* options) {
  if (!input_is(options, S_IFREG)) return false;
  char head[sizeof FK_BUNDLE_MAGIC] = "";
  FILE* file = fopen(options->input, "rbe");
  const bool has_magic = file && fread(head, sizeof head - 1, 1, file) == 1 && !strcmp(head, FK_BUNDLE_MAGIC);
  if (file) fclose(file);
  return has_magic || fk_ends_with(options->input, ".fkb");
}

fk_status fk_input_sources(const fk_options* options, fk_sources* sources) {
  *sources = (fk_sources){0};
  if (fk_input_is_bundle(options)) return FK_FAIL(FK_INVALID, "%s is a bundle; a spec is needed", options->input);
  if (input_is(options, S_IFDIR)) return fk_sources_from_folder(options->input, sources);
  fk_bytes spec;
  FK_TRY(fk_file_read(options->input, &spec));
  const fk_status status = fk_sources_from_spec(options->overrides, &spec, options->input, options->target, sources);
  fk_bytes_free(&spec);
  for (size_t i = 0; i < sources->notice_count; i++) fprintf(stderr, "skipped %s\n", sources->notices[i].data);
  return status;
}

static bool logs(void) {
  const char* setting = fk_environment("FLASHKILN_LOG");
  return setting && strcmp(setting, "0") != 0;
}

typedef struct progress {
  size_t done, total;
} progress;

static void show_progress(void* user, const fk_build_event* event) {
  progress* p = user;
  p->done++;
  if (logs()) {
    fprintf(stderr, "%s %s in %.2f s\n", event->cached ? "read from the cache" : "compiled", event->variant,
            event->seconds);
  } else if (isatty(STDERR_FILENO)) {
    fprintf(stderr, "\r\033[K");
    if (p->done < p->total) fprintf(stderr, "compiled %zu of %zu", p->done, p->total);
  }
}

fk_status fk_input_compile(const fk_options* options, const fk_sources* sources, bool to_run, fk_bytes* bundle) {
  const fk_toolchain toolchain = {options->nvcc ? fk_nvcc_find : fk_nvrtc_find, NULL, to_run ? fk_driver_version() : 0,
                                  options->line_info};
  char cache[FK_PATH_BYTES] = "";
  if (to_run) FK_TRY(fk_cache_folder(NULL, cache));
  progress p = {0};
  for (size_t i = 0; i < sources->files.count; i++) p.total += fk_is_descriptor(&sources->files.entries[i]);
  return fk_build(sources, &(fk_build_options){&toolchain, cache, options->jobs, show_progress, &p}, bundle);
}

// Leaves `sources` empty if the bundle's own code can run here.
static fk_status regenerate_if_emulating(const fk_options* options, const fk_runtime* runtime, fk_sources* sources) {
  for (size_t i = 0; i < runtime->variants.count && fk_emulating(); i++) {
    const fk_variant* variant = runtime->variants.items[i];
    if (variant->code_kind == FK_SECTION_EMULATOR_CODE) continue;
    FK_TRY(fk_sources_from_name(options->overrides, variant->descriptor.name, sources));
  }
  if (sources->files.count)
    fprintf(stderr, "the emulator cannot run cubins: using source generated from their names\n");
  return FK_OK;
}

static void print_log(void* user, fk_log_level level, const char* message) {
  (void)user, (void)level;
  fprintf(stderr, "%s\n", message);
}

static fk_status find_sources(const fk_options* options, const fk_facts* facts, fk_runtime* runtime,
                              fk_sources* sources) {
  if (!options->input) return fk_sources_from_facts(options->overrides, facts, sources);
  if (!fk_input_is_bundle(options)) return fk_input_sources(options, sources);
  FK_TRY(fk_load_bundle(runtime, options->input));
  return regenerate_if_emulating(options, runtime, sources);
}

fk_status fk_input_load(const fk_options* options, const fk_facts* facts, fk_runtime** runtime) {
  FK_TRY(fk_runtime_create(runtime));
  if (logs()) fk_set_log(*runtime, print_log, NULL);
  fk_sources sources = {0};
  fk_bytes bundle = {0};
  fk_status status = find_sources(options, facts, *runtime, &sources);
  if (!status && sources.files.count) status = fk_input_compile(options, &sources, true, &bundle);
  if (!status && bundle.data) status = fk_load_bundle_memory(*runtime, bundle.data, bundle.size);
  fk_bytes_free(&bundle);
  fk_sources_free(&sources);
  return status;
}
