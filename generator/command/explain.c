// `flashkiln explain` runs the runtime's own selection on a target record instead of a GPU, and prints each verdict.
#include <inttypes.h>

#include "command.h"
#include "route.h"
#include "runtime.h"

static fk_status load_descriptors(const fk_options* options, const fk_facts* facts, fk_runtime* runtime) {
  if (fk_input_type_of(options) == FK_BUNDLE_INPUT) {
    FK_TRY(fk_load_bundle(runtime, options->input));
    return options->tuning ? fk_load_tuning(runtime, options->tuning) : FK_OK;
  }
  fk_sources sources;
  fk_bundle described = {0};
  fk_status status = fk_input_sources(options, facts, &sources);
  if (!status) status = fk_sources_describe(&sources, &described);
  if (!status) status = fk_runtime_adopt(runtime, &described);
  fk_bundle_free(&described);
  fk_sources_free(&sources);
  return status;
}

static void print_verdict(const fk_descriptor* d, const fk_facts* facts, const fk_choice* choice, int width) {
  int64_t cost = 0, least = 0;
  char reason[FK_REASON_TEXT_BYTES];
  fk_open_item();
  fk_say("  {variant:%-*s}  ", width, d->name);
  if (fk_judge(d, facts, &cost)) {
    fk_say("{verdict:%s}: {reason:%s}\n", "refused", fk_last_error());
  } else if (fk_needs_row(d, facts) && (!choice->variant || d != &choice->variant->descriptor)) {
    fk_say("{verdict:%s}: {reason:%.*s}\n", "needs a tuning row", FK_TEXT_ARGUMENTS(d->unproven));
  } else if (!choice->variant || d == &choice->variant->descriptor) {
    fk_say("{verdict:%s}: {reason:%s}; estimated {cycles:%" PRId64 "} cycles\n", "chosen",
           fk_reason_text(choice, facts, reason), cost);
  } else if (choice->reason != FK_BY_RANK) {
    fk_say("{verdict:%s}: estimated {cycles:%" PRId64 "} cycles\n", "not the tuned one", cost);
  } else if (fk_judge(&choice->variant->descriptor, facts, &least) == FK_OK && cost < least) {
    const fk_text flaw = fk_descriptor_flaw(d);
    fk_say("{verdict:%s}: {reason:%.*s}\n", "ranked last", FK_TEXT_ARGUMENTS(flaw));
  } else {
    fk_say("{verdict:%s}: estimated {cycles:%" PRId64 "} cycles\n", "no faster", cost);
  }
  fk_close();
}

// A pass of the route, with the variant that it gets. `runs` is false for a forward that leaves everything to decode.
typedef struct leg {
  bool runs;
  fk_facts facts;
  fk_choice choice;
} leg;

// Follows fk_plan_create: if no decode variant fits, the forward takes every sequence.
static void find_legs(fk_runtime* runtime, const fk_facts* facts, leg* forward, leg* decode) {
  fk_runtime_select(runtime, facts, &forward->choice);
  const fk_route route = fk_route_of(facts, forward->choice.variant ? &forward->choice.variant->descriptor : NULL);
  decode->facts = route.decode;
  decode->runs = route.has_decode && !fk_runtime_select(runtime, &route.decode, &decode->choice);
  forward->facts = *facts, forward->runs = route.has_forward || !decode->runs;
}

static void print_variant(const fk_variant* variant, const leg* forward, const leg* decode, int width) {
  const fk_descriptor* d = &variant->descriptor;
  int64_t cost = 0;
  if (decode->runs && !fk_judge(d, &decode->facts, &cost)) {
    print_verdict(d, &decode->facts, &decode->choice, width);
  } else if (forward->runs || fk_judge(d, &forward->facts, &cost)) {
    print_verdict(d, &forward->facts, &forward->choice, width);
  } else {
    fk_open_item();
    fk_say("  {variant:%-*s}  {verdict:%s}: {reason:%s}\n", width, d->name, "not needed",
           "decode takes every sequence");
    fk_close();
  }
}

static fk_status explain(const fk_options* options, const fk_target* target, const fk_facts* facts,
                         fk_runtime* runtime) {
  FK_TRY(load_descriptors(options, facts, runtime));
  char text[FK_PROBLEM_TEXT_BYTES];
  fk_say("On {target:%s} with {sm_count:%" PRId64 "} SMs: {problem:%s}\n", target->name, target->device.sm_count,
         fk_problem_text(facts, text));
  leg forward = {0}, decode = {0};
  find_legs(runtime, facts, &forward, &decode);
  if (forward.runs && decode.runs) {
    snprintf(text, sizeof text, "Both run: decode takes each sequence of at most %" PRId64 " queries.",
             decode.facts.value[FK_FACT_few_queries]);
    fk_say("{note:%s}\n", text);
  }
  const fk_variant* const chosen[] = {forward.runs ? forward.choice.variant : NULL, decode.choice.variant};
  const fk_variants* variants = &runtime->catalog.variants;
  const int width = fk_name_width(variants);
  fk_open_list("variants");
  for (size_t i = 0; i < FK_COUNT(chosen); i++) {
    if (chosen[i]) print_variant(chosen[i], &forward, &decode, width);
  }
  for (size_t i = 0; i < variants->count; i++) {
    const fk_variant* variant = variants->items[i];
    if (variant != chosen[0] && variant != chosen[1]) print_variant(variant, &forward, &decode, width);
  }
  fk_close();
  const fk_text advice = chosen[0] ? fk_choice_advice(&forward.choice, facts) : (fk_text){0};
  if (advice.at) fk_say("Advice: {advice:%.*s}\n", FK_TEXT_ARGUMENTS(advice));
  // Selecting again restores the error message.
  return forward.runs ? fk_runtime_select(runtime, facts, &forward.choice) : FK_OK;
}

fk_status fk_command_explain(const fk_options* options) {
  fk_problem problem;
  fk_target target;
  fk_runtime* runtime = NULL;
  FK_TRY(fk_options_problem(options, &problem));
  FK_TRY(fk_target_find(options, options->target ? options->target : "native", &target));
  const fk_facts facts = fk_facts_of(&problem, &target.device);
  FK_TRY(fk_runtime_create(&runtime));
  const fk_status status = explain(options, &target, &facts, runtime);
  fk_runtime_destroy(runtime);
  return status;
}
