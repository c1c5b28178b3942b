// Implements the functions that answer questions about a problem without compiling anything.
#include <stdlib.h>

#include "route.h"
#include "runtime.h"

// Grows `most` to the workspace of any fitting variant that is loaded or that the JIT could build. Fails if there is
// none.
static fk_status survey(fk_runtime* runtime, const fk_facts* facts, fk_layout* most) {
  pthread_mutex_lock(&runtime->mutex);
  const fk_status loaded = fk_survey(&runtime->catalog, facts, most);
  pthread_mutex_unlock(&runtime->mutex);
  if (!runtime->provider) return loaded;
  const fk_status buildable = runtime->provider->survey(runtime->provider, facts, most);
  return loaded ? buildable : FK_OK;
}

static fk_status read_facts(const fk_runtime* runtime, const fk_problem* problem, fk_facts* facts) {
  fk_device device;
  return runtime ? fk_facts_read(problem, &device, facts) : FK_FAIL(FK_INVALID, "runtime is NULL");
}

fk_status fk_supports(fk_runtime* runtime, const fk_problem* problem) {
  fk_facts facts;
  fk_choice choice;
  fk_layout unused = {0};
  FK_TRY(read_facts(runtime, problem, &facts));
  if (!fk_runtime_select(runtime, &facts, &choice)) return FK_OK;
  const fk_route route = fk_route_of(&facts, NULL);
  if (!route.has_forward && !survey(runtime, &route.decode, &unused)) return FK_OK;
  return survey(runtime, &facts, &unused);
}

fk_status fk_workspace_bound(fk_runtime* runtime, const fk_problem* problem, size_t* bytes) {
  if (!bytes) return FK_FAIL(FK_INVALID, "bytes is NULL");
  fk_facts facts;
  fk_layout most = {0};
  FK_TRY(read_facts(runtime, problem, &facts));
  facts.value[FK_FACT_exact_sizes] = 0;  // the bound covers smaller problems too
  const fk_route route = fk_route_of(&facts, NULL);
  const bool decodes = fk_may_decode(&facts) && !survey(runtime, &route.decode, &most);
  const fk_status status = survey(runtime, &facts, &most);
  *bytes = fk_layout_bytes(most, facts.value[FK_FACT_workspace_limit]);
  return decodes && !route.has_forward ? FK_OK : status;
}

// ---- Candidates

typedef struct entry {
  fk_candidate candidate;
  bool is_slow;
  int64_t cost;
} entry;

typedef struct shortlist {
  entry* entries;
  size_t count;
  bool leaves_all;  // a plan would leave the whole problem to decode
} shortlist;

_Static_assert(sizeof(((fk_candidate*)NULL)->variant) == FK_NAME_BYTES, "a candidate must hold any variant's name");

static bool is_listed(const shortlist* list, const char* name) {
  for (size_t i = 0; i < list->count; i++) {
    if (strcmp(list->entries[i].candidate.variant, name) == 0) return true;
  }
  return false;
}

// Adds the catalog's variants that fit, and finds whether the one that it would select leaves the problem to decode.
static fk_status add_fitting(const fk_catalog* catalog, const fk_facts* facts, shortlist* list) {
  fk_choice choice;
  if (fk_select(catalog, facts, &choice)) return FK_OK;
  list->leaves_all = !fk_route_of(facts, &choice.variant->descriptor).has_forward;
  const fk_variant* variant = NULL;
  for (size_t cursor = 0; (variant = fk_catalog_next(catalog, facts, &cursor));) {
    const fk_descriptor* d = &variant->descriptor;
    int64_t cost = 0;
    if (facts->variant && !fk_descriptor_answers_to(d, facts->variant)) continue;
    if (fk_judge(d, facts, &cost) || is_listed(list, d->name)) continue;
    entry* added = FK_PUSH(list->entries, list->count);
    if (!added) return FK_NO_MEMORY();
    *added = (entry){.candidate.pass = facts->value[FK_FACT_pass], .is_slow = fk_descriptor_flaw(d).at, .cost = cost};
    memcpy(added->candidate.variant, d->name, FK_NAME_BYTES);
  }
  return FK_OK;
}

// The loaded variants come first, because only they are known to spill or not.
static fk_status add_candidates(fk_runtime* runtime, const fk_facts* facts, shortlist* list) {
  pthread_mutex_lock(&runtime->mutex);
  fk_status status = add_fitting(&runtime->catalog, facts, list);
  pthread_mutex_unlock(&runtime->mutex);
  if (status || !runtime->provider) return status;
  fk_bundle proposed = {0};
  fk_catalog catalog = {0};
  status = runtime->provider->propose(runtime->provider, facts, &proposed);
  if (!status) status = fk_catalog_add(&catalog, &proposed);
  if (!status) status = add_fitting(&catalog, facts, list);
  fk_bundle_free(&proposed);
  fk_catalog_free(&catalog);
  return status == FK_UNSUPPORTED ? FK_OK : status;
}

// Decode kernels are listed only where a plan would take one, so they come before the forward's.
static int compare_promise(const void* first, const void* second) {
  const entry *a = first, *b = second;
  if (a->is_slow != b->is_slow) return a->is_slow - b->is_slow;
  if (a->candidate.pass != b->candidate.pass) return a->candidate.pass == FK_PASS_DECODE ? -1 : 1;
  return a->cost != b->cost ? (a->cost > b->cost) - (a->cost < b->cost)
                            : strcmp(a->candidate.variant, b->candidate.variant);
}

fk_status fk_list_candidates(fk_runtime* runtime, const fk_problem* problem, fk_candidate* candidates, size_t capacity,
                             size_t* count) {
  if (!count || (capacity && !candidates)) return FK_FAIL(FK_INVALID, "%s is NULL", count ? "candidates" : "count");
  *count = 0;
  fk_facts facts;
  FK_TRY(read_facts(runtime, problem, &facts));
  const fk_route route = fk_route_of(&facts, NULL);
  shortlist list = {.leaves_all = !route.has_forward};
  fk_status status = add_candidates(runtime, &facts, &list);
  if (!status && list.leaves_all) status = add_candidates(runtime, &route.decode, &list);
  if (!status && list.count) {
    qsort(list.entries, list.count, sizeof *list.entries, compare_promise);
    for (size_t i = 0; i < list.count && i < capacity; i++) candidates[i] = list.entries[i].candidate;
    *count = list.count;
  }
  free(list.entries);
  return status || list.count ? status : fk_supports(runtime, problem);  // which says why nothing fits
}
