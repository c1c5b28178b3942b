// The JIT: generates and builds what a runtime lacks.
#include <stdlib.h>
#include <string.h>

#include "build.h"
#include "cache.h"
#include "resources.h"
#include "runtime.h"

typedef struct jit {
  fk_provider provider;
  fk_runtime* runtime;
  char cache_folder[FK_PATH_BYTES];
  char *overrides, *nvrtc_folder;
  pthread_mutex_t mutex;  // one build at a time, so that threads do not compile the same variant twice
  bool warned_of_cache;
} jit;

static void log_event(void* user, const fk_build_event* event) {
  jit* j = user;
  fk_log(j->runtime, FK_LOG_INFO, "%s %s in %.1f ms", event->cached ? "read from the cache" : "compiled",
         event->variant, 1e3 * event->seconds);
  if (!event->cache_failure || j->warned_of_cache) return;
  j->warned_of_cache = true;
  fk_log(j->runtime, FK_LOG_WARNING, "kernels will be compiled again in the next process: %s", event->cache_failure);
}

static fk_status build_and_load(jit* j, const fk_sources* sources, bool are_defaults) {
  const fk_toolchain toolchain = {fk_nvrtc_find, j->nvrtc_folder, .driver_version = fk_driver_version()};
  const fk_build_options options = {&toolchain, j->cache_folder, .notify = log_event, .user = j};
  fk_bytes bundle;
  fk_variants variants;
  FK_TRY(fk_build(sources, &options, &bundle));
  const fk_status status = fk_bundle_read(bundle.data, bundle.size, "the JIT's bundle", &variants);
  fk_bytes_free(&bundle);
  FK_TRY(status);
  for (size_t i = 0; i < variants.count; i++) variants.items[i]->jit_default = are_defaults;
  return fk_runtime_adopt(j->runtime, &variants);
}

static fk_status check_allowed(void) {
  const char* setting = fk_environment("FLASHKILN_JIT");
  if (!setting || strcmp(setting, "0") != 0) return FK_OK;
  return FK_FAIL(FK_UNSUPPORTED, "FLASHKILN_JIT=0 forbids compiling");
}

// All the default variants of a kind of problem are built together. No later length then waits for a compile,
// and the choice among them does not depend on which problem came first.
static fk_status generate_for(jit* j, const fk_facts* facts, bool load) {
  fk_sources sources = {0};
  fk_variants described = {0};
  fk_variant* fitting = NULL;
  fk_status status = fk_sources_from_facts(j->overrides, facts, &sources);
  if (!status) status = fk_sources_describe(&sources, &described);
  if (!status) status = fk_select(&described, facts, &fitting);
  if (!status && check_allowed()) {
    status = FK_FAIL(FK_UNSUPPORTED, "%s is not loaded, and %s", fitting->descriptor.name, fk_last_error());
  }
  if (!status && load) status = build_and_load(j, &sources, !facts->variant);
  fk_variants_free(&described);
  fk_sources_free(&sources);
  return status;
}

static fk_status provide(fk_provider* self, const fk_facts* facts, bool load) {
  jit* j = (jit*)self;
  if (!load) return generate_for(j, facts, false);
  pthread_mutex_lock(&j->mutex);
  fk_variant* found = NULL;
  const bool built_meanwhile = !fk_runtime_select(j->runtime, facts, &found) && fk_is_settled(found, facts);
  const fk_status status = built_meanwhile ? FK_OK : generate_for(j, facts, true);
  pthread_mutex_unlock(&j->mutex);
  return status;
}

static void destroy(fk_provider* self) {
  jit* j = (jit*)self;
  pthread_mutex_destroy(&j->mutex);
  free(j->overrides);
  free(j->nvrtc_folder);
  free(j);
}

static fk_status configure(jit* j, const fk_jit_options* given) {
  fk_jit_options options = {0};
  const size_t least = offsetof(fk_jit_options, nvrtc_dir) + sizeof options.nvrtc_dir;
  if (given) FK_TRY(fk_read_sized("options", given, least, &options, sizeof options));
  FK_TRY(fk_resource_overrides(options.overrides, &options.overrides));
  if (options.overrides && !(j->overrides = strdup(options.overrides))) return FK_NO_MEMORY();
  if (options.nvrtc_dir && !(j->nvrtc_folder = strdup(options.nvrtc_dir))) return FK_NO_MEMORY();
  return fk_cache_folder(options.cache_dir, j->cache_folder);
}

fk_status fk_jit_enable(fk_runtime* runtime, const fk_jit_options* options) {
  if (!runtime) return FK_FAIL(FK_INVALID, "runtime is NULL");
  jit* j = malloc(sizeof *j);
  if (!j) return FK_NO_MEMORY();
  *j = (jit){.provider = {provide, destroy}, .runtime = runtime, .mutex = PTHREAD_MUTEX_INITIALIZER};
  const fk_status status = configure(j, options);
  fk_provider* unused = status ? &j->provider : runtime->provider;
  if (!status) runtime->provider = &j->provider;
  if (unused) unused->destroy(unused);
  return status;
}

fk_status fk_jit_load_spec(fk_runtime* runtime, const char* text, const char* name, const char* target) {
  if (!runtime || !runtime->provider) return FK_FAIL(FK_INVALID, "call fk_jit_enable on the runtime first");
  if (!text) return FK_FAIL(FK_INVALID, "text is NULL");
  jit* j = (jit*)runtime->provider;
  FK_TRY(check_allowed());
  fk_sources sources = {0};
  const fk_bytes spec = {(char*)text, strlen(text)};
  fk_status status = fk_sources_from_spec(j->overrides, &spec, name ? name : "spec", target, &sources);
  for (size_t i = 0; i < sources.notice_count; i++)
    fk_log(runtime, FK_LOG_WARNING, "skipped %s", sources.notices[i].data);
  pthread_mutex_lock(&j->mutex);
  if (!status) status = build_and_load(j, &sources, false);
  pthread_mutex_unlock(&j->mutex);
  fk_sources_free(&sources);
  return status;
}
