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
  for (; *descriptors; descriptors++)
    assert_ok(fk_variants_add(&bundle.variants, *descriptors, strlen(*descriptors), "test"));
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
                            VARIANT("spills", "cost 2\nreport 168, 72, 0, \"c\""),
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

TEST(tags_force_the_best_of_the_variants_that_have_them) {
  const char* const variants[] = {VARIANT("a", "tags q64-kv64-s2\ncost 3"), VARIANT("b", "tags q64-kv64-s3\ncost 2"),
                                  VARIANT("c", "tags q640-kv64-s2\ncost 1"), NULL};
  assert_string_equal(choice(variants, (fk_problem){.variant = "kv64-q64"}), "b");
  assert_string_equal(choice(variants, (fk_problem){.variant = "q64-s2"}), "a");
  assert_fails(select_among(variants, (fk_problem){.variant = "q6"}), FK_UNSUPPORTED, "q6 is not loaded");
}

#define ROWS "capability\tdtype\thead_dim\theads\tbatch\tq_len\tkv_len\tvariant\n"
#define ROW(capability, q_len, variant) #capability "\tbf16\t64\t1\t1\t" #q_len "\t1\t" variant "\n"

static const char* tuned_choice(const char* const* variants, const char* table, int64_t q_len) {
  rows = table;
  const char* name = choice(variants, (fk_problem){.batch = 1, .q_len = q_len, .kv_len = 1});
  rows = "";
  return name;
}

TEST(the_nearest_row_that_names_a_fitting_variant_decides) {
  const char* const variants[] = {VARIANT("usual", "cost 100"), VARIANT("a", "cost 110\nreport 1, 72, 0, \"c\""),
                                  VARIANT("b", "cost 120"), VARIANT("other", "match dtype = fp16"), NULL};
  const char* table =
      ROWS ROW(90, 100, "a") ROW(90, 10000, "b") ROW(80, 500, "b") ROW(90, 600, "other") ROW(90, 700, "gone");
  for (int64_t q_len = 100; q_len < 1000; q_len += 100) assert_string_equal(tuned_choice(variants, table, q_len), "a");
  assert_string_equal(tuned_choice(variants, table, 1100), "b");
  assert_string_equal(tuned_choice(variants, ROWS ROW(80, 100, "a"), 100), "usual");
  assert_string_equal(tuned_choice(variants, ROWS ROW(90, 100, "b") ROW(0, 100, "a"), 100), "a");
}

TEST(a_row_does_not_carry_over_to_where_its_variant_falls_behind) {
  const char* const variants[] = {VARIANT("fine", "cost q_len"), VARIANT("coarse", "cost 1050 * ceil_div(q_len, 1000)"),
                                  NULL};
  const char* table = ROWS ROW(90, 1000, "coarse");
  assert_string_equal(tuned_choice(variants, table, 1000), "coarse");
  assert_string_equal(tuned_choice(variants, table, 3000), "coarse");
  assert_string_equal(tuned_choice(variants, table, 1100), "fine");
}

TEST(the_index_finds_what_a_search_of_all_variants_finds) {
  uint64_t seed = 1;
  fk_catalog catalog = {0};
  for (int i = 0; i < 300; i++) {
    char text[200];
    int size = snprintf(text, sizeof text, HEAD("v%d") "step k\n", i % 200);
    for (int fact = FK_FACT_head_dim; fact <= FK_FACT_kv_heads; fact++) {
      const int value = (int)(next_random(&seed) % 4);
      if (value)
        size += snprintf(text + size, sizeof text - (size_t)size, "match %s = %d\n", fk_fact_name(fact), value);
    }
    fk_bundle bundle = {0};
    assert_ok(fk_variants_add(&bundle.variants, text, (size_t)size, "test"));
    assert_ok(fk_catalog_add(&catalog, &bundle));

    fk_facts facts = {0};
    for (int fact = FK_FACT_head_dim; fact <= FK_FACT_kv_heads; fact++)
      facts.value[fact] = 1 + (int64_t)(next_random(&seed) % 3);
    size_t fitting = 0;
    int64_t cost = 0;
    for (size_t j = 0; j < catalog.variants.count; j++)
      fitting += !fk_judge(&catalog.variants.items[j]->descriptor, &facts, &cost);
    fk_choice chosen;
    fk_select(&catalog, &facts, &chosen);
    assert_int_equal(chosen.fitting, fitting);
  }
  fk_catalog_free(&catalog);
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
      cmocka_unit_test(tags_force_the_best_of_the_variants_that_have_them),
      cmocka_unit_test(the_nearest_row_that_names_a_fitting_variant_decides),
      cmocka_unit_test(a_row_does_not_carry_over_to_where_its_variant_falls_behind),
      cmocka_unit_test(the_index_finds_what_a_search_of_all_variants_finds),
      cmocka_unit_test(the_report_takes_the_worst_kernel),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
