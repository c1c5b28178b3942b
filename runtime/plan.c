// Creates plans: routes the problem, chooses a variant or asks the JIT for one, and loads its kernels.
#include "plan.h"

#include <stdlib.h>

#include "quirks.h"
#include "route.h"
#include "runtime.h"

// Returns whether a choice stands without asking the JIT. A loaded but slow variant must not hide a fast one that the
// JIT could build.
static bool is_settled(const fk_choice* choice, const fk_facts* facts) {
  const fk_variant* variant = choice->variant;
  if (facts->variant || variant->jit_was_asked) return true;
  return !variant->was_forced && (choice->reason != FK_BY_RANK || !fk_descriptor_flaw(&variant->descriptor).at);
}

static fk_status choose(fk_runtime* runtime, const fk_facts* facts, fk_choice* choice) {
  const fk_status found = fk_runtime_select(runtime, facts, choice);
  if (!runtime->provider || (!found && is_settled(choice, facts))) return found;

  const fk_status provided = runtime->provider->provide(runtime->provider, facts, 1);
  if (provided && found) return provided;
  if (provided) fk_log(runtime, FK_LOG_WARNING, "the JIT has nothing faster: %s", fk_last_error());
  FK_TRY(fk_runtime_select(runtime, facts, choice));
  if (!facts->variant) choice->variant->jit_was_asked = true;
  return FK_OK;
}

static fk_status load_library(const fk_driver* driver, fk_variant* variant) {
  const fk_descriptor* descriptor = &variant->descriptor;
  if ((variant->code_kind == FK_SECTION_EMULATOR_CODE) != fk_emulating()) {
    return FK_FAIL(FK_UNSUPPORTED, "%s was built for %s; build it again with FLASHKILN_EMULATE %s", descriptor->name,
                   fk_emulating() ? "a GPU" : "the emulator", fk_emulating() ? "set" : "unset");
  }
  cu_library library = NULL;
  if (FK_DRIVER(driver, cuLibraryLoadData, &library, variant->code, NULL, NULL, 0, NULL, NULL, 0)) {
    int version = 0;
    driver->cuDriverGetVersion(&version);
    return FK_FAIL(
        FK_DRIVER_FAILED,
        "cannot load %s, compiled by %s, with a driver for CUDA %d.%d; if that is older, update it or build with "
        "an NVRTC as old: %s",
        descriptor->name, descriptor->report.compiler, version / 1000, version % 1000 / 10, fk_last_error());
  }
  variant->library = library;
  return FK_OK;
}

// Asking for each kernel's function makes the driver load it into this context now, and not in the first run.
static fk_status load_kernels(fk_plan* plan, fk_variant* variant) {
  if (!variant->library) FK_TRY(load_library(plan->driver, variant));
  for (size_t i = 0; i < plan->descriptor->step_count; i++) {
    const fk_step* step = &plan->descriptor->steps[i];
    cu_function function = NULL;
    if (FK_DRIVER(plan->driver, cuLibraryGetKernel, &plan->kernels[i], variant->library, step->kernel)) {
      return FK_FAIL(FK_DRIVER_FAILED, "%s has no kernel %s: %s", plan->descriptor->name, step->kernel,
                     fk_last_error());
    }
    FK_TRY(FK_DRIVER(plan->driver, cuKernelGetFunction, &function, plan->kernels[i]));
    const int shared_bytes = (int)plan->slots[step->shared_bytes];
    if (shared_bytes <= 48 << 10) continue;  // every GPU allows 48 KiB without opting in
    FK_TRY(FK_DRIVER(plan->driver, cuKernelSetAttribute, CU_FUNCTION_DYNAMIC_SHARED_BYTES, shared_bytes,
                     plan->kernels[i], plan->device_handle));
  }
  return FK_OK;
}

static fk_status fill_plan(fk_runtime* runtime, const fk_device* device, const fk_facts* facts, fk_variant* variant,
                           fk_plan* plan) {
  plan->driver = device->driver, plan->device_handle = device->handle;
  plan->mends_tensor_maps = fk_misjudges_tensor_maps(device);
  plan->descriptor = &variant->descriptor;
  fk_program_plan(&plan->descriptor->program, facts, plan->slots);
  plan->layout = fk_lay_out_regions(plan->descriptor, plan->slots);
  int version = 0;  // a CUDA graph can capture a programmatic dependent launch from CUDA 12.3 on
  FK_TRY(FK_DRIVER(plan->driver, cuDriverGetVersion, &version));
  plan->overlaps = plan->slots[plan->descriptor->overlaps] > 0 && version >= 12030;
  plan->kernels = calloc(plan->descriptor->step_count, sizeof(cu_kernel));
  if (!plan->kernels) return FK_NO_MEMORY();

  fk_context_scope scope;
  FK_TRY(fk_device_home(device, &plan->home));
  FK_TRY(fk_context_enter(plan->driver, plan->device_handle, plan->home, &scope));
  pthread_mutex_lock(&runtime->mutex);
  const fk_status status = load_kernels(plan, variant);
  pthread_mutex_unlock(&runtime->mutex);
  return fk_context_leave(&scope, status);
}

static void report(fk_runtime* runtime, const fk_facts* facts, const fk_choice* choice) {
  const fk_descriptor* descriptor = &choice->variant->descriptor;
  // An application may plan for every new length, so a variant warns once.
  const fk_text flaw = fk_descriptor_flaw(descriptor), advice = fk_choice_advice(choice, facts);
  if ((flaw.at || advice.at) && !atomic_exchange(&choice->variant->warned, true)) {
    if (flaw.at) fk_log(runtime, FK_LOG_WARNING, "%s is slow: %.*s", descriptor->name, FK_TEXT_ARGUMENTS(flaw));
    if (advice.at) fk_log(runtime, FK_LOG_WARNING, "%.*s", FK_TEXT_ARGUMENTS(advice));
  }
  if (runtime->log) {
    char problem[FK_PROBLEM_TEXT_BYTES], reason[FK_REASON_TEXT_BYTES];
    fk_log(runtime, FK_LOG_INFO, "planned %s for %s: %s", descriptor->name, fk_problem_text(facts, problem),
           fk_reason_text(choice, facts, reason));
  }
  pthread_mutex_lock(&runtime->mutex);
  const fk_status recorded = fk_record_add(&runtime->record, facts, descriptor->name);
  pthread_mutex_unlock(&runtime->mutex);
  if (recorded) fk_log(runtime, FK_LOG_WARNING, "FLASHKILN_RECORD: %s", fk_last_error());
}

static fk_status plan_variant(fk_runtime* runtime, const fk_device* device, const fk_facts* facts, fk_plan** plan) {
  fk_choice choice;
  FK_TRY(choose(runtime, facts, &choice));
  *plan = calloc(1, sizeof **plan + choice.variant->descriptor.program.slot_count * sizeof(int64_t));
  if (!*plan) return FK_NO_MEMORY();
  FK_TRY(fill_plan(runtime, device, facts, choice.variant, *plan));
  report(runtime, facts, &choice);
  return FK_OK;
}

// Finds the route. The JIT builds a kind's decode kernels together with a forward that may leave them anything, so no
// later length waits for a compiler. A bundle may hold decode kernels alone, and then nothing is compiled for them.
static fk_status find_route(fk_runtime* runtime, const fk_facts* facts, fk_route* route) {
  fk_choice choice;
  *route = fk_route_of(facts, NULL);
  if (!fk_may_decode(facts)) return FK_OK;
  const bool decode_serves = !route->has_forward && !fk_runtime_select(runtime, &route->decode, &choice);
  if (decode_serves && fk_runtime_select(runtime, facts, &choice)) return FK_OK;
  const fk_status status = choose(runtime, facts, &choice);
  if (!status) *route = fk_route_of(facts, &choice.variant->descriptor);
  return status == FK_UNSUPPORTED && !route->has_forward ? FK_OK : status;
}

// Plans the forward, decode or both, as the route says. If no decode variant is available, the forward takes every
// sequence.
static fk_status plan_route(fk_runtime* runtime, const fk_device* device, const fk_facts* facts, fk_plan** plan) {
  fk_route route;
  FK_TRY(find_route(runtime, facts, &route));
  if (!route.has_decode) return plan_variant(runtime, device, facts, plan);
  fk_status status = plan_variant(runtime, device, &route.decode, plan);
  if (status == FK_UNSUPPORTED || status == FK_UNAVAILABLE) {
    fk_log(runtime, FK_LOG_INFO, "the forward takes sequences with few queries too: %s", fk_last_error());
    fk_plan_destroy(*plan), *plan = NULL;
    return plan_variant(runtime, device, facts, plan);
  }
  if (status || !route.has_forward) return status;

  fk_plan* partner = *plan;
  *plan = NULL;
  status = plan_variant(runtime, device, &route.forward, plan);
  if (status) return fk_plan_destroy(partner), status;
  (*plan)->partner = partner;
  (*plan)->layout = partner->layout = fk_layout_for_both((*plan)->layout, partner->layout);
  return FK_OK;
}

// Warns of plans that are valid, but seldom what the program wants. A runtime warns of each cause once.
static void warn_of_pitfalls(fk_runtime* runtime, const fk_device* device, const fk_facts* facts) {
  const fk_problem p = fk_problem_of(facts);
  const bool starts_at_key_0 = fk_reads_diagonal(&p) && !p.diagonal && !p.causal_offset;
  if (p.cached && starts_at_key_0 && !atomic_exchange(&runtime->warned_of_diagonal, true)) {
    fk_log(runtime, FK_LOG_WARNING,
           "the problem is cached and its diagonal is top-left, so a sequence's first query stands at key 0; for "
           "queries that follow the cached keys, set diagonal to FK_DIAGONAL_BOTTOM_RIGHT");
  }
  if (!facts->variant && fk_lacks_tensor_cores(device) && !atomic_exchange(&runtime->warned_of_gpu, true)) {
    fk_log(runtime, FK_LOG_WARNING, FK_NO_TENSOR_CORES);
  }
}

fk_status fk_plan_create(fk_runtime* runtime, const fk_problem* problem, fk_plan** plan) {
  if (!plan) return FK_FAIL(FK_INVALID, "plan is NULL");
  *plan = NULL;
  if (!runtime) return FK_FAIL(FK_INVALID, "runtime is NULL");
  fk_device device;
  fk_facts facts;
  FK_TRY(fk_facts_read(problem, &device, &facts));
  const fk_status status = plan_route(runtime, &device, &facts, plan);
  if (status) fk_plan_destroy(*plan), *plan = NULL;
  if (!status) warn_of_pitfalls(runtime, &device, &facts);
  return status;
}

void fk_plan_destroy(fk_plan* plan) {
  while (plan) {
    fk_plan* const partner = plan->partner;
    free(plan->kernels);
    free(plan);
    plan = partner;
  }
}

const char* fk_plan_variant(const fk_plan* plan) { return plan->descriptor->name; }
size_t fk_plan_workspace_bytes(const fk_plan* plan) {
  return fk_layout_bytes(plan->layout, plan->slots[FK_FACT_workspace_limit]);
}
size_t fk_plan_state_bytes(const fk_plan* plan) { return plan->layout.zeroed_bytes; }
