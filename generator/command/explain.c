// flashkiln explain: the runtime's own selection, on a target's record instead of a GPU.
#include <inttypes.h>
#include <stdio.h>

#include "command.h"
#include "select.h"

static fk_status read_candidates(const fk_options* options, const fk_facts* facts, fk_variants* variants) {
  *variants = (fk_variants){0};
  if (fk_input_is_bundle(options)) {
    fk_bytes bundle;
    FK_TRY(fk_file_read(options->input, &bundle));
    const fk_status status = fk_bundle_read(bundle.data, bundle.size, options->input, variants);
    fk_bytes_free(&bundle);
    return status;
  }
  fk_sources sources = {0};
  fk_status status =
      options->input ? fk_input_sources(options, &sources) : fk_sources_from_facts(options->overrides, facts, &sources);
  if (!status) status = fk_sources_describe(&sources, variants);
  fk_sources_free(&sources);
  return status;
}

static void print_verdict(const fk_descriptor* d, const fk_facts* facts, const fk_variant* chosen, int width) {
  int64_t cost = 0, least = 0;
  printf("  %-*s  ", width, d->name);
  if (fk_judge(d, facts, &cost)) {
    printf("refused: %s\n", fk_last_error());
  } else if (!chosen || d == &chosen->descriptor) {
    printf("chosen: estimated %" PRId64 " cycles\n", cost);
  } else if (fk_judge(&chosen->descriptor, facts, &least) == FK_OK && cost < least) {
    const fk_text flaw = fk_descriptor_flaw(d);
    printf("ranked last: %.*s\n", fk_text_length(flaw), flaw.at);
  } else {
    printf("no faster: estimated %" PRId64 " cycles\n", cost);
  }
}

fk_status fk_command_explain(const fk_options* options) {
  fk_problem problem;
  fk_target target;
  FK_TRY(fk_options_problem(options, &problem));
  FK_TRY(fk_target_find(options->overrides, options->target ? options->target : "native", &target));
  const fk_facts facts = fk_facts_of(&problem, &target.device);

  fk_variants variants;
  fk_status status = read_candidates(options, &facts, &variants);
  if (!status) {
    printf("On %s with %" PRId64 " SMs: ", target.name, target.device.sm_count);
    fk_print_problem(&problem);
    fk_variant* chosen = NULL;
    fk_select(&variants, &facts, &chosen);
    const int width = fk_name_width(&variants);
    if (chosen) print_verdict(&chosen->descriptor, &facts, chosen, width);
    for (size_t i = 0; i < variants.count; i++) {
      if (variants.items[i] != chosen) print_verdict(&variants.items[i]->descriptor, &facts, chosen, width);
    }
    if (!chosen) status = fk_select(&variants, &facts, &chosen);  // again, for its message
  }
  fk_variants_free(&variants);
  return status;
}
