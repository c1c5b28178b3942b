#include "report.h"
#include "select.h"
#include "unit.h"

#define VARIANT(name, lines) HEAD(name) lines "\nstep k\n"

static char chosen_name[FK_NAME_BYTES];

static const char* rows = "";  // the text of a tuning table

static fk_status select_among(const char* const* descriptors, fk_problem given) {
  given.size = sizeof given, given.dtype = FK_DTYPE_BF16, given.head_dim = 64, given.heads = 1;
  fk_problem problem;
  assert_ok(fk_problem_read(&given, &problem));
  const fk_facts facts = fk_facts_of(&problem, &(fk_device){.capability = 90, .sm_count = 10});
  fk_bundle bundle = {0};
  for (; *descriptors; descriptors++) assert_ok(fk_variants_add(&bundle.variants, *descriptors, strlen(*descriptors), "test"));
  assert_ok(fk_table_parse(&bundle.tuning, rows, strlen(rows), "rows", FK_BUNDLED));
  fk_catalog catalog = {0};
  assert_ok(fk_catalog_add(&catalog, &bundle));
  fk_choice choice;
  const fk_status status = fk_select(&catalog, &facts, &choice);
  snprintf(chosen_name, sizeof chosen_name, "%s", choice.variant ? choice.variant->descriptor.name : "");
  fk_catalog_free(&catalog);
  return status;
}

static const char* choice(const char* const* descriptors, fk_problem problem) {
  assert_ok(select_among(descriptors, problem));
  return chosen_name;
}

TEST(the_cheapest_for_the_lengths_wins_unless_one_is_forced) {
  const char* const variants[] = {VARIANT("small", "cost 3 * q_len"), VARIANT("large", "cost q_len + 100"), NULL};
  assert_string_equal(choice(variants, (fk_problem){.q_len = 10}), "small");
  assert_string_equal(choice(variants, (fk_problem){.q_len = 1000}), "large");
  assert_string_equal(choice(variants, (fk_problem){.q_len = 1000, .variant = "small"}), "small");
}

TEST(flawed_code_is_ranked_last) {
  const char* variants[] = {VARIANT("serialised", "cost 1\nreport 168, 0, 1, \"c\""),
                            VARIANT("spills", "cost 2\nreport 168, 8, 0, \"c\""),
                            VARIANT("clean", "cost 3\nreport 168, 0, 0, \"c\""), NULL};
  assert_string_equal(choice(variants, (fk_problem){0}), "clean");
  variants[2] = NULL;
  assert_string_equal(choice(variants, (fk_problem){0}), "spills");
}

TEST(an_option_that_a_variant_does_not_name_is_refused) {
  const char* const variants[] = {VARIANT("a", "accept deterministic"), NULL};
  assert_string_equal(choice(variants, (fk_problem){.deterministic = 1}), "a");
  assert_fails(select_among(variants, (fk_problem){.batch_invariant = 1}), FK_UNSUPPORTED, "batch_invariant is 1");
  assert_fails(select_among(variants, (fk_problem){.mask = FK_MASK_CAUSAL}), FK_UNSUPPORTED, "mask is causal");
}

TEST(a_workspace_limit_rules_variants_out) {
  const char* variants[] = {VARIANT("greedy", "region r scratch = 1000 * device.sm_count"), VARIANT("frugal", "cost 5"),
                            NULL};
  assert_string_equal(choice(variants, (fk_problem){0}), "greedy");
  assert_string_equal(choice(variants, (fk_problem){.workspace_limit = 9999}), "frugal");
  variants[1] = NULL;
  assert_fails(select_among(variants, (fk_problem){.workspace_limit = 9999}), FK_UNSUPPORTED, "at least 10240");
}

TEST(a_refusal_speaks_of_the_closest_variant) {
  const char* const variants[] = {VARIANT("near", "match dtype = fp16\nmatch head_dim = 64"),
                                  VARIANT("far", "match dtype = fp16\nmatch head_dim = 128"), NULL};
  assert_fails(select_among(variants, (fk_problem){0}), FK_UNSUPPORTED, "near, dtype is bf16; it must be fp16");
}

TEST(the_report_takes_the_worst_kernel) {
  const fk_report report = fk_report_from_log(
      "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized\n"
      "    16 bytes stack frame, 72 bytes spill stores, 80 bytes spill loads\n"
      "ptxas info    : Used 168 registers, used 16 barriers\n"
      "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
      "ptxas info    : Used 30 registers, used 0 barriers\n");
  assert_int_equal(report.registers, 168);
  assert_int_equal(report.spill_bytes, 72);
  assert_true(report.serialised);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_cheapest_for_the_lengths_wins_unless_one_is_forced),
      cmocka_unit_test(flawed_code_is_ranked_last),
      cmocka_unit_test(an_option_that_a_variant_does_not_name_is_refused),
      cmocka_unit_test(a_workspace_limit_rules_variants_out),
      cmocka_unit_test(a_refusal_speaks_of_the_closest_variant),
      cmocka_unit_test(the_report_takes_the_worst_kernel),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
