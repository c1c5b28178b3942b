// Reads a bundle, selects from it and evaluates its programs. The checksum would stop nearly every input, so each is
// also tried as the sections of a sound bundle, and as its one descriptor.
#include "bundle_writer.h"
#include "fuzz.h"
#include "select.h"

static void evaluate(const fk_descriptor* descriptor, const fk_facts* facts) {
  int64_t slots[FK_MAX_SLOTS];
  fk_program_plan(&descriptor->program, facts, slots);
  fk_lay_out_regions(descriptor, slots);
  fk_program_run(&descriptor->program, FK_AT_RUN, slots);
  fk_descriptor_require(descriptor, FK_AT_RUN, slots, FK_UNSUPPORTED);
  for (size_t i = 0; i < descriptor->step_count; i++)
    REQUIRE(descriptor->steps[i].argument_bytes <= FK_MAX_ARGUMENT_BYTES);
}

static void use(const void* bytes, size_t size) {
  fk_bundle bundle;
  fk_catalog catalog = {0};
  if (fk_bundle_read(bytes, size, "input", &bundle) || fk_catalog_add(&catalog, &bundle)) return;
  const fk_problem problem = {.dtype = FK_DTYPE_BF16,
                              .out_dtype = FK_DTYPE_BF16,
                              .head_dim = 64,
                              .v_head_dim = 64,
                              .heads = 8,
                              .kv_heads = 2,
                              .batch = 3,
                              .q_len = 1000,
                              .kv_len = 2000};
  const fk_facts facts =
      fk_facts_of(&problem, &(fk_device){.capability = 90, .sm_count = 132, .shared_bytes = 1 << 18});
  fk_choice choice;
  char reason[FK_REASON_TEXT_BYTES];
  if (fk_select(&catalog, &facts, &choice) == FK_OK) REQUIRE(*fk_reason_text(&choice, &facts, reason));
  for (size_t i = 0; i < catalog.variants.count; i++) evaluate(&catalog.variants.items[i]->descriptor, &facts);
  fk_catalog_free(&catalog);
}

static void finish_and_use(fk_buffer* buffer) {
  fk_bytes bundle;
  REQUIRE(fk_bundle_finish(buffer, &bundle) == FK_OK);
  use(bundle.data, bundle.size);
  fk_bytes_free(&bundle);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  use(data, size);
  fk_buffer buffer;
  fk_bundle_begin(&buffer);
  fk_buffer_append(&buffer, data, size);
  finish_and_use(&buffer);

  fk_bundle_begin(&buffer);
  fk_bundle_add_section(&buffer, FK_SECTION_DESCRIPTOR, &(fk_bytes){(char*)data, size});
  fk_bundle_add_section(&buffer, FK_SECTION_CUBIN, &(fk_bytes){"code", 4});
  finish_and_use(&buffer);
  return 0;
}
