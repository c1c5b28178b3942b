// The JIT generates and compiles the variants that a runtime lacks.
#include <stdlib.h>
#include <string.h>

#include "build.h"
#include "resources.h"
#include "route.h"
#include "runtime.h"
#include "tuning.h"

typedef struct jit {
  fk_provider provider;
  fk_runtime* runtime;
  fk_cache cache;
  char *overrides, *nvrtc_folder;
  atomic_bool forbidden;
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

static bool is_loaded(jit* j, const fk_descriptor* descriptor) {
  pthread_mutex_lock(&j->runtime->mutex);
  const bool found = fk_catalog_has(&j->runtime->catalog, descriptor);
  pthread_mutex_unlock(&j->runtime->mutex);
  return found;
}

static double rank_unless_loaded(void* j, const fk_descriptor* descriptor) { return is_loaded(j, descriptor) ? -1 : 0; }

static fk_status build_and_load(jit* j, const fk_sources* sources, bool were_forced) {
  const fk_toolchain toolchain = {fk_nvrtc_find, j->nvrtc_folder, .driver_version = fk_driver_version()};
  const fk_build_options options = {&toolchain, &j->cache, .notify = log_event, .rank = rank_unless_loaded, .user = j};
  fk_bytes bytes;
  fk_bundle bundle = {0};
  FK_TRY(fk_build(sources, &options, &bytes));
  const bool is_empty = bytes.size == FK_BUNDLE_HEADER_BYTES;
  const fk_status status = is_empty ? FK_OK : fk_bundle_read(bytes.data, bytes.size, "the JIT's bundle", &bundle);
  fk_bytes_free(&bytes);
  FK_TRY(status);
  for (size_t i = 0; i < bundle.variants.count; i++) bundle.variants.items[i]->was_forced = were_forced;
  return fk_runtime_adopt(j->runtime, &bundle);
}

// Returns who forbids compiling, or NULL.
static const char* ban_of(const jit* j) {
  return j->forbidden ? "the program" : fk_environment_is_off("FLASHKILN_JIT") ? "FLASHKILN_JIT=0" : NULL;
}

static fk_status check_allowed(jit* j, const fk_variants* variants) {
  const char* ban = ban_of(j);
  for (size_t i = 0; ban && i < variants->count; i++) {
    const fk_descriptor* descriptor = &variants->items[i]->descriptor;
    if (is_loaded(j, descriptor)) continue;
    return FK_FAIL(FK_UNSUPPORTED, "%s is not loaded, and %s forbids compiling", descriptor->name, ban);
  }
  return FK_OK;
}

// An order is a request to the JIT, for the variants of either a spec or some problems.
typedef struct order {
  const fk_bytes* spec;
  const char *spec_name, *target;
  const fk_facts* problems;
  size_t count;
  fk_layout* survey;  // if not NULL, receives the workspace bound, and nothing is built
  bool candidates;    // asks for the tuner's candidates too
} order;

static fk_status generate(jit* j, const order* o, fk_sources* sources) {
  fk_facts* problems = calloc(o->count + 1, sizeof *problems);
  if (!problems) return FK_NO_MEMORY();
  for (size_t i = 0; i < o->count; i++) {
    const fk_graph* graph = fk_runtime_graph(j->runtime, o->problems[i].value[FK_FACT_functions]);
    problems[i] = o->problems[i], problems[i].graph = graph ? graph->text : NULL;
  }
  fk_table tuning = {0};
  pthread_mutex_lock(&j->runtime->mutex);
  fk_status status = fk_table_join(&tuning, &j->runtime->catalog.tuning);
  pthread_mutex_unlock(&j->runtime->mutex);
  const fk_generator generator = {j->overrides, o->target, &tuning, o->candidates, 0};
  if (!status) {
    status = o->spec ? fk_sources_from_spec(&generator, o->spec, o->spec_name, sources)
                     : fk_sources_from_facts(&generator, problems, o->count, sources);
  }
  fk_table_free(&tuning);
  free(problems);
  for (size_t i = 0; i < sources->notice_count; i++) {
    fk_log(j->runtime, FK_LOG_WARNING, "skipped %s", sources->notices[i].data);
  }
  return status;
}

// Checks before compiling that the generated descriptors fit every problem, and that compiling is allowed.
static fk_status check_order(jit* j, const order* o, const fk_sources* sources) {
  fk_bundle described;
  fk_catalog catalog = {0};
  fk_choice choice;
  fk_status status = fk_sources_describe(sources, &described);
  if (!status) status = fk_catalog_add(&catalog, &described);
  for (size_t i = 0; !status && i < o->count; i++) status = fk_select(&catalog, &o->problems[i], &choice);
  if (!status && o->survey) status = fk_survey(&catalog, o->problems, o->survey);
  if (!status) status = check_allowed(j, &catalog.variants);
  fk_bundle_free(&described);
  fk_catalog_free(&catalog);
  return status;
}

// All the default and tuned variants of a kind of problem are built together. No later length then waits for a
// compile, and the choice among them does not depend on which problem came first.
static fk_status fill(jit* j, const order* o) {
  bool has_forced = false;
  for (size_t i = 0; i < o->count; i++) has_forced |= o->problems[i].variant != NULL;
  fk_sources sources = {0};
  fk_status status = generate(j, o, &sources);
  if (!status) status = check_order(j, o, &sources);
  if (!status && !o->survey) {
    pthread_mutex_lock(&j->mutex);
    status = build_and_load(j, &sources, has_forced);
    pthread_mutex_unlock(&j->mutex);
  }
  fk_sources_free(&sources);
  return status;
}

static fk_status provide(fk_provider* self, const fk_facts* problems, size_t count) {
  return fill((jit*)self, &(order){.problems = problems, .count = count});
}

static fk_status survey(fk_provider* self, const fk_facts* facts, fk_layout* most) {
  return fill((jit*)self, &(order){.problems = facts, .count = 1, .survey = most});
}

static fk_status propose(fk_provider* self, const fk_facts* facts, fk_bundle* candidates) {
  if (ban_of((jit*)self)) return FK_OK;
  fk_sources sources = {0};
  fk_status status = generate((jit*)self, &(order){.problems = facts, .count = 1, .candidates = true}, &sources);
  if (!status) status = fk_sources_describe(&sources, candidates);
  fk_sources_free(&sources);
  return status;
}

static void destroy(fk_provider* self) {
  jit* j = (jit*)self;
  pthread_mutex_destroy(&j->mutex);
  free(j->overrides);
  free(j->nvrtc_folder);
  free(j);
}

// The program did not name the tables in the user's folder, so a bad one gives only a warning.
static fk_status load_tables(jit* j) {
  fk_bundle tables = {0};
  const fk_status status = fk_tuning_load_shipped(j->overrides, &tables.tuning);
  if (status) return fk_bundle_free(&tables), status;
  if (fk_tuning_load_folder(&tables.tuning))
    fk_log(j->runtime, FK_LOG_WARNING, "a tuning table is ignored: %s", fk_last_error());
  return fk_runtime_adopt(j->runtime, &tables);
}

static fk_status configure(jit* j, const fk_jit_options* given) {
  fk_jit_options options = {0};
  const size_t least = offsetof(fk_jit_options, cache_limit) + sizeof options.cache_limit;
  if (given) FK_TRY(fk_read_sized("options", given, least, &options, sizeof options));
  FK_TRY(fk_resource_overrides(options.overrides, &options.overrides));
  if (options.overrides && !(j->overrides = strdup(options.overrides))) return FK_NO_MEMORY();
  if (options.nvrtc_dir && !(j->nvrtc_folder = strdup(options.nvrtc_dir))) return FK_NO_MEMORY();
  FK_TRY(fk_cache_open(options.cache_dir, options.cache_limit, &j->cache));
  return load_tables(j);
}

fk_status fk_jit_enable(fk_runtime* runtime, const fk_jit_options* options) {
  if (!runtime) return FK_FAIL(FK_INVALID, "runtime is NULL");
  jit* j = malloc(sizeof *j);
  if (!j) return FK_NO_MEMORY();
  *j = (jit){.provider = {provide, survey, propose, destroy}, .runtime = runtime, .mutex = PTHREAD_MUTEX_INITIALIZER};
  const fk_status status = configure(j, options);
  fk_provider* unused = status ? &j->provider : runtime->provider;
  if (!status) runtime->provider = &j->provider;
  if (unused) unused->destroy(unused);
  return status;
}

static fk_status find_jit(fk_runtime* runtime, jit** j) {
  *j = runtime ? (jit*)runtime->provider : NULL;
  return *j ? FK_OK : FK_FAIL(FK_INVALID, "call fk_jit_enable on the runtime first");
}

fk_status fk_jit_allow(fk_runtime* runtime, int allowed) {
  jit* j = NULL;
  FK_TRY(find_jit(runtime, &j));
  j->forbidden = !allowed;
  return FK_OK;
}

// The caller's struct may be larger or smaller than ours, so its size is the array's stride.
static const fk_problem* problem_at(const fk_problem* problems, size_t index) {
  return (const fk_problem*)((const char*)problems + index * problems->size);
}

static fk_status precompile(jit* j, const fk_problem* problems, size_t count, fk_facts* facts) {
  size_t kinds = count;
  for (size_t i = 0; i < count; i++) {
    fk_device device;
    fk_layout unused = {0};
    const fk_status status = fk_facts_read(problem_at(problems, i), &device, &facts[i]);
    if (status) return FK_FAIL(status, "problem %zu: %s", i, fk_last_error());
    facts[kinds] = facts[i], facts[kinds].value[FK_FACT_pass] = FK_PASS_DECODE;
    kinds += fk_may_decode(&facts[i]) && !survey(&j->provider, &facts[kinds], &unused);
  }
  FK_TRY(fill(j, &(order){.problems = facts, .count = kinds}));
  for (size_t i = 0; i < count; i++) {  // creating a plan loads its kernels into the driver
    fk_plan* plan = NULL;
    FK_TRY(fk_plan_create(j->runtime, problem_at(problems, i), &plan));
    fk_plan_destroy(plan);
  }
  return FK_OK;
}

fk_status fk_jit_precompile(fk_runtime* runtime, const fk_problem* problems, size_t count) {
  jit* j = NULL;
  FK_TRY(find_jit(runtime, &j));
  if (!count) return FK_OK;
  if (!problems) return FK_FAIL(FK_INVALID, "problems is NULL");
  fk_facts* facts = calloc(count, 2 * sizeof *facts);  // each forward may need a decode too
  const fk_status status = facts ? precompile(j, problems, count, facts) : FK_NO_MEMORY();
  free(facts);
  return status;
}

fk_status fk_jit_load_spec(fk_runtime* runtime, const char* text, const char* name, const char* target) {
  jit* j = NULL;
  FK_TRY(find_jit(runtime, &j));
  if (!text) return FK_FAIL(FK_INVALID, "text is NULL");
  const fk_bytes spec = {(char*)text, strlen(text)};
  return fill(j, &(order){&spec, name ? name : "spec", target, .count = 0});
}
