#include "select.h"

#include <inttypes.h>
#include <string.h>

fk_layout fk_lay_out_regions(const fk_descriptor* descriptor, int64_t* slots) {
  const uint64_t most = UINT64_C(1) << 48;  // beyond any memory, and no count of regions overflows
  fk_layout layout = {0};
  for (size_t i = 0; i < descriptor->region_count; i++) {
    const fk_region* region = &descriptor->regions[i];
    size_t* total = region->zeroed ? &layout.zeroed_bytes : &layout.scratch_bytes;
    const uint64_t bytes = (uint64_t)slots[region->bytes] < most ? (uint64_t)slots[region->bytes] : most;
    slots[region->address] = (int64_t)*total;
    *total += (bytes + FK_REGION_ALIGNMENT - 1) / FK_REGION_ALIGNMENT * FK_REGION_ALIGNMENT;
  }
  return layout;
}

static size_t count_mismatches(const fk_descriptor* descriptor, const fk_facts* facts) {
  size_t count = 0;
  for (size_t i = 0; i < descriptor->match_count; i++) {
    count += facts->value[descriptor->matches[i].fact] != descriptor->matches[i].value;
  }
  return count;
}

fk_status fk_judge(const fk_descriptor* descriptor, const fk_facts* facts, int64_t* cost) {
  char given[24], needed[24];
  for (size_t i = 0; i < descriptor->match_count; i++) {
    const int fact = descriptor->matches[i].fact;
    if (facts->value[fact] == descriptor->matches[i].value) continue;
    return FK_FAIL(FK_UNSUPPORTED, "%s is %s; it must be %s", fk_fact_name(fact),
                   fk_value_text(fact, facts->value[fact], given),
                   fk_value_text(fact, descriptor->matches[i].value, needed));
  }
  const uint64_t ignored = facts->options & ~descriptor->program.named_facts;
  if (ignored) {
    const int fact = __builtin_ctzll(ignored);
    return FK_FAIL(FK_UNSUPPORTED, "%s is %s; that option is not supported", fk_fact_name(fact),
                   fk_value_text(fact, facts->value[fact], given));
  }

  int64_t slots[FK_MAX_SLOTS];
  fk_program_plan(&descriptor->program, facts, slots);
  FK_TRY(fk_descriptor_require(descriptor, FK_AT_PLAN, slots, FK_UNSUPPORTED));
  const fk_layout layout = fk_lay_out_regions(descriptor, slots);
  const size_t workspace = layout.scratch_bytes + layout.zeroed_bytes;
  const int64_t limit = facts->value[FK_FACT_workspace_limit];
  if (limit && workspace > (size_t)limit) {
    return FK_FAIL(FK_UNSUPPORTED, "workspace_limit is %" PRId64 "; it must be at least %zu", limit, workspace);
  }
  *cost = slots[descriptor->cost];
  return FK_OK;
}

// A kernel with a notice is slower by design, and serialised wgmma costs more than spills do.
static int flaw_rank(const fk_variant* variant) {
  const fk_descriptor* d = &variant->descriptor;
  return 4 * (d->notice.at != NULL) + 2 * (d->report.serialised != 0) + (d->report.spill_bytes != 0);
}

fk_status fk_select(const fk_variants* variants, const fk_facts* facts, fk_variant** chosen) {
  const fk_descriptor* closest = NULL;
  size_t fewest_mismatches = SIZE_MAX;
  int64_t least_cost = 0, cost = 0;
  *chosen = NULL;
  for (size_t i = variants->count; i-- > 0;) {
    fk_variant* variant = variants->items[i];
    if (facts->variant && strcmp(facts->variant, variant->descriptor.name) != 0) continue;
    const size_t mismatches = count_mismatches(&variant->descriptor, facts);
    if (mismatches < fewest_mismatches) {
      closest = &variant->descriptor;
      fewest_mismatches = mismatches;
    }
    if (mismatches || fk_judge(&variant->descriptor, facts, &cost)) continue;
    const int order = *chosen ? flaw_rank(variant) - flaw_rank(*chosen) : -1;
    if (order < 0 || (order == 0 && cost < least_cost)) {
      *chosen = variant;
      least_cost = cost;
    }
  }
  if (*chosen) return FK_OK;
  if (!closest && facts->variant) return FK_FAIL(FK_UNSUPPORTED, "the variant %s is not loaded", facts->variant);
  if (!closest) return FK_FAIL(FK_UNSUPPORTED, "no variant is loaded: load a bundle, or enable the JIT");
  fk_judge(closest, facts, &cost);
  return FK_FAIL(FK_UNSUPPORTED, "no variant fits; for the closest, %s, %s", closest->name, fk_last_error());
}
