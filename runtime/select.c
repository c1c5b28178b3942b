// Judges whether each variant fits a problem, and chooses among those that do by tuning rows and estimated cost.
#include "select.h"

#include <inttypes.h>
#include <string.h>

fk_layout fk_lay_out_regions(const fk_descriptor* descriptor, int64_t* slots) {
  const uint64_t most = UINT64_C(1) << 48;  // more than any GPU's memory, yet too little for the sum to overflow
  fk_layout layout = {0};
  for (size_t i = 0; i < descriptor->region_count; i++) {
    const fk_region* region = &descriptor->regions[i];
    size_t* total = region->zeroed ? &layout.zeroed_bytes : &layout.scratch_bytes;
    const uint64_t bytes = (uint64_t)slots[region->bytes] < most ? (uint64_t)slots[region->bytes] : most;
    slots[region->address] = (int64_t)*total;
    *total += (bytes + FK_REGION_ALIGNMENT - 1) / FK_REGION_ALIGNMENT * FK_REGION_ALIGNMENT;
  }
  const int64_t spare = descriptor->has_spare ? slots[descriptor->spare] : 0;
  layout.spare_bytes = spare < 0 ? 0 : spare < FK_MOST_SPARE_BYTES ? (size_t)spare : FK_MOST_SPARE_BYTES;
  return layout;
}

size_t fk_layout_bytes(fk_layout layout, int64_t workspace_limit) {
  const size_t needed = layout.scratch_bytes + layout.zeroed_bytes, wanted = needed + layout.spare_bytes;
  const bool is_limited = workspace_limit && workspace_limit < FK_SPARE_CEILING_BYTES;
  const size_t limit = is_limited ? (size_t)workspace_limit : FK_SPARE_CEILING_BYTES;
  return wanted <= limit ? wanted : needed > limit ? needed : limit;
}

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

fk_layout fk_layout_for_both(fk_layout a, fk_layout b) {
  return (fk_layout){larger(a.scratch_bytes, b.scratch_bytes), larger(a.zeroed_bytes, b.zeroed_bytes),
                     larger(a.spare_bytes, b.spare_bytes)};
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

// A lower rank is better. A notice (slow by design) is the worst flaw, then serialised wgmma, and then spills.
static int flaw_rank(const fk_variant* variant) {
  const fk_descriptor* d = &variant->descriptor;
  return 4 * (d->notice.at != NULL) + 2 * (d->report.serialised != 0) +
         (d->report.spill_bytes > fk_report_spill_limit(&d->report));
}

static double ratio(double a, double b) { return a > b ? (a + 1) / (b + 1) : (b + 1) / (a + 1); }

// Returns how far a tuning row is from the problem: the product of the ratios of their sizes, doubled for each other
// fact that differs. It is 1 for the same problem.
static double distance(const fk_facts* row, const fk_facts* facts) {
  const int64_t *a = row->value, *b = facts->value;
  double product =
      ratio((double)a[FK_FACT_batch] * (double)a[FK_FACT_heads], (double)b[FK_FACT_batch] * (double)b[FK_FACT_heads]);
  for (int fact = 0; fact <= FK_FACT_device_sm_count; fact++) {
    if (a[fact] == b[fact] || (fact >= FK_FACT_device_capability && !a[fact])) continue;
    const bool shares_work = fact == FK_FACT_batch || fact == FK_FACT_heads || fact == FK_FACT_kv_heads;
    const bool is_size = fact == FK_FACT_q_len || fact == FK_FACT_kv_len || fact == FK_FACT_device_sm_count;
    product *= shares_work ? 1.01 : is_size ? ratio((double)a[fact], (double)b[fact]) : 2;
  }
  return product;
}

typedef struct contender {
  fk_variant* variant;
  int64_t cost;
} contender;

// A hint is a tuning row that names a variant which fits.
typedef struct hint {
  contender named;
  const fk_table_row* row;
  double distance;
} hint;

static bool outranks(contender later, contender best) {
  const int order = best.variant ? flaw_rank(later.variant) - flaw_rank(best.variant) : -1;
  return order < 0 || (order == 0 && later.cost <= best.cost);
}

static bool is_nearer(hint a, hint b) {
  if (!b.row || a.distance != b.distance) return !b.row || a.distance < b.distance;
  return a.row->authority != b.row->authority ? a.row->authority > b.row->authority : a.row->order > b.row->order;
}

static void consider_rows(const fk_catalog* catalog, const fk_facts* facts, contender named, hint* nearest) {
  const fk_rows table = fk_catalog_rows(catalog, named.variant->descriptor.name);
  for (size_t i = 0; i < table.count; i++) {
    const int64_t capability = table.rows[i].facts.value[FK_FACT_device_capability];
    if (capability && capability != facts->value[FK_FACT_device_capability]) continue;
    const hint next = {named, &table.rows[i], distance(&table.rows[i].facts, facts)};
    if (is_nearer(next, *nearest)) *nearest = next;
  }
}

// Returns whether a nearby tuning row applies to this problem. The row shows that its variant beat the best ranked one
// at the row's sizes, whatever the estimates said. That is trusted here unless the estimates put the variant over 2%
// further behind than they did there, as when its tiles fill the last wave badly.
static bool carries_over(hint near, contender best, const fk_facts* facts) {
  fk_facts there = near.row->facts;
  for (int fact = FK_FACT_device_capability; fact < FK_PLAN_FACT_COUNT; fact++) {
    if (!there.value[fact]) there.value[fact] = facts->value[fact];
  }
  int64_t named_cost = 0, best_cost = 0;
  if (fk_judge(&near.named.variant->descriptor, &there, &named_cost)) return false;
  const bool was_behind = !fk_judge(&best.variant->descriptor, &there, &best_cost) && named_cost > best_cost;
  const double lag_there = was_behind ? ratio((double)named_cost, (double)best_cost) : 1;
  return (double)near.named.cost <= 1.02 * lag_there * (double)best.cost;
}

bool fk_needs_row(const fk_descriptor* descriptor, const fk_facts* facts) {
  return descriptor->unproven.at && !fk_descriptor_is_named_by(descriptor, facts->variant);
}

static fk_status refuse(const fk_variants* variants, const fk_facts* facts) {
  const fk_descriptor* closest = NULL;
  for (size_t i = variants->count; i-- > 0;) {
    const fk_descriptor* descriptor = &variants->items[i]->descriptor;
    if (facts->variant && !fk_descriptor_answers_to(descriptor, facts->variant)) continue;
    if (!closest || count_mismatches(descriptor, facts) < count_mismatches(closest, facts)) closest = descriptor;
  }
  if (!closest && facts->variant) return FK_FAIL(FK_UNSUPPORTED, "the variant %s is not loaded", facts->variant);
  if (!closest) return FK_FAIL(FK_UNSUPPORTED, "no variant is loaded: load a bundle, or enable the JIT");
  int64_t cost = 0;
  if (!fk_judge(closest, facts, &cost)) {
    return FK_FAIL(FK_UNSUPPORTED,
                   "only %s fits, but %.*s; `flashkiln tune` can check and select it, or force it by name",
                   closest->name, FK_TEXT_ARGUMENTS(closest->unproven));
  }
  return FK_FAIL(FK_UNSUPPORTED, "no variant fits; for the closest, %s, %s", closest->name, fk_last_error());
}

fk_status fk_select(const fk_catalog* catalog, const fk_facts* facts, fk_choice* choice) {
  *choice = (fk_choice){0};
  contender best = {0}, next = {0};
  hint nearest = {0};
  for (size_t cursor = 0; (next.variant = fk_catalog_next(catalog, facts, &cursor));) {
    if (facts->variant && !fk_descriptor_answers_to(&next.variant->descriptor, facts->variant)) continue;
    if (fk_judge(&next.variant->descriptor, facts, &next.cost)) continue;
    if (!fk_needs_row(&next.variant->descriptor, facts)) {
      choice->fitting++;
      if (outranks(next, best)) best = next;
    }
    // Rows choose by size, which the bits of a batch-invariant problem must not depend on.
    if (!facts->value[FK_FACT_batch_invariant]) consider_rows(catalog, facts, next, &nearest);
  }
  if (!best.variant && !nearest.row) return refuse(&catalog->variants, facts);
  choice->variant = best.variant;
  choice->is_tuned = nearest.row != NULL;
  if (nearest.row && (nearest.distance == 1 || !best.variant || carries_over(nearest, best, facts))) {
    choice->variant = nearest.named.variant;
    choice->reason = nearest.distance == 1 ? FK_BY_OWN_ROW : FK_BY_NEAR_ROW;
    choice->tuned_for = nearest.row->facts;
  }
  return FK_OK;
}

// Regions grow with the problem's sizes, so the largest sizes bound them. The exception is a counter that some sizes do
// not need, so an empty region is counted as present. Small problems may want the most spare bytes.
fk_status fk_survey(const fk_catalog* catalog, const fk_facts* facts, fk_layout* most) {
  fk_choice choice;
  FK_TRY(fk_select(catalog, facts, &choice));
  const fk_variant* variant = NULL;
  for (size_t cursor = 0; (variant = fk_catalog_next(catalog, facts, &cursor));) {
    const fk_descriptor* d = &variant->descriptor;
    int64_t slots[FK_MAX_SLOTS];
    fk_program_plan(&d->program, facts, slots);
    for (const fk_region* region = d->regions; region < d->regions + d->region_count; region++) {
      if (!slots[region->bytes]) slots[region->bytes] = 1;
    }
    if (d->has_spare) most->spare_bytes = FK_MOST_SPARE_BYTES;
    *most = fk_layout_for_both(*most, fk_lay_out_regions(d, slots));
  }
  return FK_OK;
}

fk_text fk_choice_advice(const fk_choice* choice, const fk_facts* facts) {
  const bool heeds_rows = !facts->variant && !facts->value[FK_FACT_batch_invariant];
  return heeds_rows && !choice->is_tuned ? choice->variant->descriptor.advice : (fk_text){0};
}

const char* fk_reason_text(const fk_choice* choice, const fk_facts* facts, char text[FK_REASON_TEXT_BYTES]) {
  char row[FK_PROBLEM_TEXT_BYTES];
  if (facts->variant) return "it was forced";
  if (choice->reason == FK_BY_OWN_ROW) return "a tuning row names it for this problem";
  if (choice->reason == FK_BY_NEAR_ROW) {
    snprintf(text, FK_REASON_TEXT_BYTES, "the nearest tuning row names it, for %s",
             fk_problem_text(&choice->tuned_for, row));
  } else if (choice->fitting > 1) {
    snprintf(text, FK_REASON_TEXT_BYTES, "it is the best ranked of the %zu variants that fit", choice->fitting);
  } else {
    return "it is the only variant that fits";
  }
  return text;
}
