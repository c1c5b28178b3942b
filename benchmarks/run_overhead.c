// Host time of fk_run, beside the same driver calls made directly. One run is recorded to learn those calls.
#include <string.h>

#include "measure.h"
#include "plan.h"
#include "trial.h"

enum { ROUNDS = 201, CALLS = 100, MOST_MAPS = 8 };

typedef struct map_call {
  size_t offset;
  int dtype, interleave, swizzle, promotion, fill;
  uint32_t rank, box[FK_MAX_AXES], steps[FK_MAX_AXES];
  void *address, *to;
  uint64_t extents[FK_MAX_AXES], strides[FK_MAX_AXES];
} map_call;

static const fk_driver* driver;
static struct {
  _Alignas(FK_TENSOR_MAP_BYTES) char argument[FK_MAX_ARGUMENT_BYTES];
  map_call maps[MOST_MAPS];
  int map_count, launch_count;
  cu_function function;
  cu_launch launch;
} recorded;

static cu_result record_map(void* to, int dtype, uint32_t rank, void* address, const uint64_t* extents,
                            const uint64_t* strides, const uint32_t* box, const uint32_t* steps, int interleave,
                            int swizzle, int promotion, int fill) {
  if (recorded.map_count == MOST_MAPS) return 1;
  map_call* call = &recorded.maps[recorded.map_count++];
  *call = (map_call){0, dtype, interleave, swizzle, promotion, fill, rank, .address = address, .to = to};
  memcpy(call->extents, extents, rank * sizeof *extents);
  memcpy(call->strides, strides, (rank - 1) * sizeof *strides);
  memcpy(call->box, box, rank * sizeof *box);
  memcpy(call->steps, steps, rank * sizeof *steps);
  return 0;
}

static cu_result record_launch(const cu_launch* launch, cu_function function, void** arguments, void** extra) {
  (void)extra;
  recorded.function = function;
  recorded.launch = *launch;
  memcpy(recorded.argument, arguments[0], sizeof recorded.argument);
  for (int i = 0; i < recorded.map_count; i++) {
    recorded.maps[i].offset = (size_t)((char*)recorded.maps[i].to - (char*)arguments[0]);
  }
  return recorded.launch_count++;  // a second launch would not be replayed, so it fails
}

static void record(fk_plan* plan, const fk_args* args) {
  driver = plan->driver;
  fk_driver recorder = *driver;
  recorder.cuTensorMapEncodeTiled = record_map;
  recorder.cuLaunchKernelEx = record_launch;
  plan->driver = &recorder;
  require_ok(fk_run(plan, args));
  plan->driver = driver;
}

static fk_status call_directly(void) {
  for (const map_call* m = recorded.maps; m < recorded.maps + recorded.map_count; m++) {
    FK_TRY(FK_DRIVER(driver, cuTensorMapEncodeTiled, recorded.argument + m->offset, m->dtype, m->rank, m->address,
                     m->extents, m->strides, m->box, m->steps, m->interleave, m->swizzle, m->promotion, m->fill));
  }
  void* arguments[] = {recorded.argument};
  return FK_DRIVER(driver, cuLaunchKernelEx, &recorded.launch, recorded.function, arguments, NULL);
}

// Through fk_run if there is a plan.
static double microseconds(const fk_plan* plan, const fk_args* args) {
  require_ok(FK_DRIVER(driver, cuStreamSynchronize, NULL));
  const double start = fk_now();
  for (int i = 0; i < CALLS; i++) require_ok(plan ? fk_run(plan, args) : call_directly());
  return (fk_now() - start) / CALLS * 1e6;
}

int main(void) {
  const fk_problem problem = {sizeof problem, .dtype = FK_DTYPE_BF16, .head_dim = 64,        .heads = 4, .batch = 2,
                              .q_len = 64,    .kv_len = 64,           .mask = FK_MASK_CAUSAL};
  fk_runtime* runtime = NULL;
  fk_plan* plan = NULL;
  fk_context_scope scope;
  fk_trial trial;
  require_ok(fk_device_enter(0, &scope));
  require_ok(fk_runtime_create(&runtime));
  require_ok(fk_jit_enable(runtime, NULL));
  require_ok(fk_plan_create(runtime, &problem, &plan));
  require_ok(fk_trial_create(&(fk_trial_setup){problem, .scale_factor = 1}, &trial));
  require_ok(fk_trial_equip(&trial, plan, true));
  record(plan, &trial.args);

  double ours[ROUNDS], direct[ROUNDS], added[ROUNDS];
  for (int round = 0; round < ROUNDS; round++) {
    ours[round] = microseconds(plan, &trial.args);
    direct[round] = microseconds(NULL, NULL);
    added[round] = ours[round] - direct[round];
  }
  printf("fk_run %.2f us | %d tensor maps and a launch, directly %.2f us | added %.2f us\n", fk_median(ours, ROUNDS),
         recorded.map_count, fk_median(direct, ROUNDS), fk_median(added, ROUNDS));
  return fk_context_leave(&scope, FK_OK);
}
