// Lists the test cases, decides which apply to a variant, and runs one.
#include "cases.h"

#include "bound.h"
#include "select.h"

#define TOP FK_DIAGONAL_TOP_LEFT
#define BOTTOM FK_DIAGONAL_BOTTOM_RIGHT

// clang-format off
const fk_case fk_cases[] = {
  // name             batch heads kv_heads q_len kv_len  inputs       scale  diagonal offset
  {"one key",             1,    1, 1,    1,    1, FK_INPUT_random,   1, TOP,       0, 0},
  {"tails",               1,    2, 1,  203,  331, FK_INPUT_random,   1, BOTTOM,    0, FK_CASE_LOOSE_PLAN | FK_CASE_QUICK},
  {"many tiles",          2,    3, 1,  450,  450, FK_INPUT_random,   1, TOP,       0, FK_CASE_TWO_SMS | FK_CASE_SCATTERED},
  {"short tiles",        11,    4, 2,   70,    9, FK_INPUT_random,   1, TOP,       0, FK_CASE_TWO_SMS | FK_CASE_QUICK},
  {"one query",           2,    2, 2,    1, 1100, FK_INPUT_random,   1, BOTTOM,    0, FK_CASE_SCATTERED},
  {"few queries",         5,    6, 2,    3,  700, FK_INPUT_random,   1, BOTTOM,    0, FK_CASE_QUICK},
  {"many heads",          3,   16, 8,    1, 5000, FK_INPUT_random,   1, BOTTOM,    0, FK_CASE_GPU_ONLY},
  {"no keys",             2,    2, 1,    5,    0, FK_INPUT_random,   1, TOP,       0, FK_CASE_SCATTERED},
  {"no queries",          1,    1, 1,    0,    4, FK_INPUT_random,   1, TOP,       0, 0},
  {"top left",            1,    1, 1,    2,    5, FK_INPUT_ramp,     1, TOP,       0, 0},
  {"bottom right",        1,    1, 1,    2,    5, FK_INPUT_ramp,     1, BOTTOM,    0, FK_CASE_MASKED_ONLY},
  {"empty rows",          1,    2, 1,  420,   30, FK_INPUT_ramp,     1, BOTTOM,    0, FK_CASE_MASKED_ONLY | FK_CASE_TWO_SMS},
  {"offset up",           1,    1, 1,  130,  400, FK_INPUT_random,   1, TOP,      77, FK_CASE_MASKED_ONLY},
  {"offset down",         1,    1, 1,  300,  300, FK_INPUT_random,   1, TOP,    -131, FK_CASE_MASKED_ONLY},
  {"all hidden",          1,    1, 1,    7,    7, FK_INPUT_random,   1, TOP,      -7, FK_CASE_MASKED_ONLY},
  {"scale 0",             1,    1, 1,   20,  300, FK_INPUT_random,   0, BOTTOM,    0, 0},
  {"negative scale",      1,    1, 1,   20,  300, FK_INPUT_peaked,  -1, BOTTOM,    0, 0},
  {"peaked rows",         1,    1, 1,   70,  700, FK_INPUT_peaked,   1, BOTTOM,    0, 0},
  {"one strong key",      1,    1, 1,   70,  700, FK_INPUT_spike,    1, BOTTOM,    0, 0},
  {"rising scores",       1,    1, 1,   40,  900, FK_INPUT_rising,   1, BOTTOM,    0, FK_CASE_QUICK},
  {"falling scores",      1,    1, 1,   40,  600, FK_INPUT_falling,  1, BOTTOM,    0, 0},
  {"huge scores",         1,    1, 1,   20,  600, FK_INPUT_huge,     1, BOTTOM,    0, FK_CASE_FORWARD_ONLY},
  {"extreme values",      1,    1, 1,   20,  300, FK_INPUT_extreme,  1, BOTTOM,    0, FK_CASE_FORWARD_ONLY},
  {"NaN query",           1,    1, 1,   16,  300, FK_INPUT_nan,      1, BOTTOM,    0, 0},
  {"full GPU",            3,    8, 2, 1500, 1700, FK_INPUT_random,   1, BOTTOM,    0, FK_CASE_GPU_ONLY},
  {"clusters",            1,    4, 2,  530,  391, FK_INPUT_random,   1, BOTTOM,    0, FK_CASE_CLUSTERED | FK_CASE_QUICK},
  {"GPU of clusters",     3,    8, 2, 1500, 1700, FK_INPUT_random,   1, BOTTOM,    0, FK_CASE_CLUSTERED | FK_CASE_GPU_ONLY},
};
// clang-format on

const size_t fk_case_count = FK_COUNT(fk_cases);

fk_problem fk_variant_kind(const fk_descriptor* descriptor) {
  fk_problem problem = {.size = sizeof problem, .variant = descriptor->name};
  for (size_t i = 0; i < descriptor->match_count; i++) {
    int64_t* field = fk_problem_field(&problem, descriptor->matches[i].fact);
    if (field) *field = descriptor->matches[i].value;
  }
  return problem;
}

fk_status fk_variant_suits(const fk_descriptor* descriptor, const fk_device* device) {
  fk_problem problem = fk_variant_kind(descriptor);
  problem.batch = problem.heads = problem.kv_heads = problem.q_len = problem.kv_len = 1;
  const fk_facts facts = fk_facts_of(&problem, device);
  int64_t cost = 0;
  return fk_judge(descriptor, &facts, &cost);
}

static bool may_cluster(const fk_descriptor* descriptor) {
  for (size_t i = 0; i < descriptor->step_count; i++) {
    if (descriptor->steps[i].may_cluster) return true;
  }
  return false;
}

bool fk_case_applies(const fk_case* c, const fk_descriptor* descriptor) {
  if ((c->flags & FK_CASE_GPU_ONLY) && fk_emulating()) return false;
  const fk_problem kind = fk_variant_kind(descriptor);
  // With a cache, the lengths do not decide whether CTAs form clusters.
  if ((c->flags & FK_CASE_CLUSTERED) && (!may_cluster(descriptor) || kind.cached)) return false;
  if (fk_is_helper(kind.pass)) return c->flags & FK_CASE_QUICK;
  // Gradients of huge or extreme inputs overflow, or are lost to the rounding of the LSE. Dropout's gain lifts such
  // values past the dtype's range.
  if ((c->flags & FK_CASE_FORWARD_ONLY) && (kind.pass != FK_PASS_FORWARD || kind.dropout)) return false;
  // A score function may overflow on huge scores, as by squaring them, and may lose a NaN in a comparison.
  const bool changes_scores = descriptor->graph && descriptor->graph->score != FK_NO_NODE;
  if (changes_scores && (c->kind == FK_INPUT_huge || c->kind == FK_INPUT_nan)) return false;
  // The bounds for quantising take the inputs to be standard normal, and some dtypes have no code for NaN.
  if (fk_quantises(&kind) && c->kind != FK_INPUT_random && c->kind != FK_INPUT_ramp) return false;
  if (fk_has_scales(kind.dtype) && c->kind == FK_INPUT_nan && kind.dtype != FK_DTYPE_MXFP8) return false;
  return !(c->flags & FK_CASE_MASKED_ONLY) || fk_has_diagonal(kind.mask) || kind.functions;
}

static bool is_deterministic(const fk_descriptor* descriptor, const fk_device* device, fk_problem problem) {
  problem.deterministic = true;
  const fk_facts facts = fk_facts_of(&problem, device);
  int64_t cost = 0;
  return problem.pass != FK_PASS_BACKWARD || !fk_judge(descriptor, &facts, &cost);
}

static fk_status run_twice(fk_trial* trial, const fk_plan* plan, bool repeats, fk_accuracy* accuracy) {
  uint64_t hashes[2];
  for (int with_state = 0; with_state < 2; with_state++) {
    FK_TRY(fk_trial_equip(trial, plan, with_state));
    FK_TRY(fk_trial_run(trial, plan));
    hashes[with_state] = fk_trial_hash(trial);
    if (!with_state || hashes[0] != hashes[1]) FK_TRY(fk_trial_compare(trial, accuracy));
  }
  return hashes[0] == hashes[1] || !repeats ? FK_OK : FK_FAIL(FK_DRIVER_FAILED, "two runs gave different bits");
}

fk_status fk_case_run(const fk_case* c, fk_runtime* runtime, const fk_device* device, const fk_descriptor* descriptor,
                      fk_accuracy* accuracy) {
  fk_trial_setup setup = {fk_variant_kind(descriptor), c->kind,          c->scale_factor, c->flags & FK_CASE_SCATTERED,
                          c->flags & FK_CASE_BRIEF,    descriptor->graph};
  fk_problem* p = &setup.problem;
  // A ramp breaks the bounds' assumptions: in NVFP4 its first values share a scale with ones 16 times their size.
  if (fk_quantises(p) && fk_v_precision(p) == FK_DTYPE_NVFP4) setup.kind = FK_INPUT_random;
  p->device = device->ordinal;
  p->batch = c->batch, p->heads = c->heads, p->kv_heads = c->kv_heads, p->q_len = c->q_len, p->kv_len = c->kv_len;
  if (fk_is_helper(p->pass)) return fk_check_helper(runtime, p, accuracy);
  if (p->indices && p->q_len > 1) p->heads *= p->q_len < 40 ? p->q_len : 40, p->q_len = 1;  // a tile is one query
  if (p->packed) p->q_len *= p->batch, p->kv_len *= p->cached ? 1 : p->batch;
  if (fk_reads_diagonal(p)) p->diagonal = c->diagonal, p->causal_offset = c->causal_offset;
  if (p->mask == FK_MASK_WINDOW) p->window_left = c->kv_len * 2 / 3, p->window_right = c->q_len % 3;
  if (p->block_sparse) p->list_length = c->kv_len % 2 * 2, p->layout_heads = c->batch > 2 ? c->kv_heads : c->heads;
  p->accumulate = p->pass == FK_PASS_BACKWARD && p->out_dtype == FK_DTYPE_FP32 && c->q_len % 2;
  if ((c->flags & FK_CASE_TWO_SMS) && device->sm_count > 2) p->spare_sms = device->sm_count - 2;

  fk_problem bounds = *p;
  if (c->flags & FK_CASE_LOOSE_PLAN) bounds.batch += 3, bounds.q_len += p->indices ? 0 : 1000, bounds.kv_len += 5000;
  if (c->flags & FK_CASE_CLUSTERED) bounds.q_len = bounds.kv_len = 9216;  // an even number of tiles at any tile size
  fk_plan* plan = NULL;
  FK_TRY(fk_plan_create(runtime, &bounds, &plan));
  fk_trial trial;
  fk_status status = fk_trial_create(&setup, &trial);
  if (!status) status = run_twice(&trial, plan, is_deterministic(descriptor, device, *p), accuracy);
  fk_trial_destroy(&trial);
  fk_plan_destroy(plan);
  return status;
}
