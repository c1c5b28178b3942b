// Implements fk_supports and fk_workspace_bound, which answer questions about a problem without compiling anything.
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
  const fk_route route = fk_route_of(&facts, NULL);
  const bool decodes = fk_may_decode(&facts) && !survey(runtime, &route.decode, &most);
  const fk_status status = survey(runtime, &facts, &most);
  *bytes = fk_layout_bytes(most, facts.value[FK_FACT_workspace_limit]);
  return decodes && !route.has_forward ? FK_OK : status;
}
