#include "tuning.h"
#include "unit.h"

#define HEADER "dtype\thead_dim\theads\tbatch\tq_len\tkv_len\tvariant\n"

static fk_status parse(const char* text, fk_table* table) {
  return fk_table_parse(table, text, strlen(text), "t.tsv", FK_USERS_OWN);
}

static fk_table_row random_row(uint64_t* seed) {
  fk_problem given = {sizeof given, .dtype = FK_DTYPE_FP16 + (int64_t)(next_random(seed) % 2), .head_dim = 64,
                      .kv_heads = 1};
  int64_t* const sizes[] = {&given.heads, &given.batch, &given.q_len, &given.kv_len};
  for (size_t i = 0; i < FK_COUNT(sizes); i++) *sizes[i] = 1 + (int64_t)(next_random(seed) % 2 << 40);
  given.mask = (int64_t)(next_random(seed) % 2);
  given.causal_offset = given.mask * -(int64_t)(next_random(seed) % 2);
  fk_problem problem;
  assert_ok(fk_problem_read(&given, &problem));
  const fk_facts facts = fk_facts_of(&problem, &(fk_device){.capability = 90, .sm_count = 132});
  fk_table_row row = fk_row_of(&facts, "");
  snprintf(row.variant, sizeof row.variant, "kind.sm90a.tiling-%d", (int)(next_random(seed) % 1000));
  snprintf(row.notes[FK_NOTE_gpu], FK_NOTE_BYTES, "%s", next_random(seed) % 2 ? "NVIDIA H100, PCIe" : "");
  return row;
}

TEST(a_written_table_is_sorted_and_reads_back_with_the_latest_row_of_each_problem) {
  for (uint64_t seed = 0; seed < 50; seed++) {
    fk_table all = {0}, written = {0}, read = {0};
    for (uint64_t draw = seed, i = 0; i < 4 * seed; i++) {
      const fk_table_row row = random_row(&draw);
      assert_ok(fk_table_add(&all, &row));
    }
    fk_bytes text;
    assert_ok(fk_table_join(&written, &all));
    assert_ok(fk_tuning_text(&written, &text));
    assert_ok(parse(text.data, &read));
    for (size_t i = 1; i < read.count; i++) assert_true(fk_row_compare(&read.rows[i - 1], &read.rows[i]) < 0);
    size_t matched = 0;
    for (size_t i = 0; i < read.count; i++) {
      const fk_table_row* latest = NULL;
      for (size_t j = 0; j < all.count; j++) {
        if (fk_row_compare(&all.rows[j], &read.rows[i]) == 0) latest = &all.rows[j], matched++;
      }
      assert_string_equal(latest ? latest->variant : "", read.rows[i].variant);
      assert_string_equal(latest ? latest->notes[FK_NOTE_gpu] : "?", read.rows[i].notes[FK_NOTE_gpu]);
    }
    assert_int_equal(matched, all.count);
    fk_bytes_free(&text);
    fk_table_free(&all), fk_table_free(&written), fk_table_free(&read);
  }
}

TEST(one_problem_keeps_a_row_for_each_target) {
  fk_table table = {0};
  assert_ok(parse(HEADER
                  "bf16\t64\t1\t1\t1\t1\tk.sm90a.a\nbf16\t64\t1\t1\t1\t1\tk.sm80.b\nbf16\t64\t1\t1\t1\t1\tk.sm90a.c",
                  &table));
  fk_tuning_tidy(&table);
  assert_int_equal(table.count, 2);
  assert_string_equal(table.rows[0].variant, "k.sm80.b");
  assert_string_equal(table.rows[1].variant, "k.sm90a.c");
  fk_table_free(&table);
}

TEST(a_table_means_the_same_however_it_was_saved) {
  static const char* const spellings[] = {
      HEADER "bf16\t64\t8\t2\t100\t200\tk.sm90a.t\n",
      "\xef\xbb\xbf" HEADER "bf16\t64\t8\t2\t100\t200\tk.sm90a.t",
      "\"# flashkiln tuning table 1\"\t\t\r\n\r\n" HEADER
      "\t\t\t\r\n  bfloat16 \t64\t8\t2\t100\t200 \tK.SM90A.T\t\t \r\n \r\n",
      "\tVariant\tKV len\tQ-len\tBATCH\tHeads\tHeadDim\tDType\r\tk.sm90a.t\t\"200\"\t100\t2\t8\t64\ttorch.bfloat16\r",
      "# a note, with commas\n" HEADER HEADER "BF16\t64\t8\t2\t100\t200\tk.sm90a.t\n# the end",
  };
  fk_table table = {0};
  for (size_t i = 0; i < FK_COUNT(spellings); i++) {
    assert_ok(parse(spellings[i], &table));
    assert_int_equal(table.count, i + 1);
    const fk_problem p = fk_problem_of(&table.rows[i].facts);
    assert_true(p.dtype == FK_DTYPE_BF16 && p.head_dim == 64 && p.v_head_dim == 64 && p.heads == 8 && p.kv_heads == 8);
    assert_true(p.batch == 2 && p.q_len == 100 && p.kv_len == 200 && p.mask == FK_MASK_NONE);
    assert_string_equal(table.rows[i].variant, "k.sm90a.t");
  }
  fk_table_free(&table);
}

TEST(a_mistake_names_its_line_and_adds_no_row) {
  static const char* const mistakes[][2] = {
      {"dtype,head_dim,heads\n", "t.tsv:1: this line is separated by commas"},
      {"\ndtype;head_dim\n", "t.tsv:2: this line is separated by semicolons"},
      {HEADER "bf16 64 1 1 1 1\n", "t.tsv:2: this line is separated by spaces"},
      {"\xff\xfe"
       "d",
       "t.tsv: it is UTF-16"},
      {"# flashkiln tuning table 2\n", "format is version 2"},
      {"dtype\thead_dmi\n", "unknown column 'head_dmi'; did you mean 'head_dim'?"},
      {"dtype\thead_dim\n", "the column 'heads' is missing"},
      {"dtype\tDTYPE\n", "'dtype' is there twice"},
      {HEADER "bf16\t64\t1\t1\t1\t1\nbflaot16\t64\t1\t1\t1\t1\n",
       "t.tsv:3: unknown dtype 'bflaot16'; did you mean 'bf16'?"},
      {HEADER "bf16\t64\t1\t1\t1,024\t1\n", "q_len is '1,024'; it must be a whole number"},
      {HEADER "bf16\t64\t1\t1\t99999999999999999999\t1\n", "it must be a whole number"},
      {HEADER "bf16\t64\t1\t-1\t1\t1\n", "batch is -1"},
      {HEADER "bf16\t64\t1\t1\t\t1\n", "q_len is empty"},
      {HEADER "bf16\t64\t1\t1\t1\t1\t$(id)\n", "'$(id)' is not a variant's name"},
      {HEADER "bf16\t64\t1\t1\t1\t1\tk\t7\n", "'7' stands under no column"},
  };
  for (size_t i = 0; i < FK_COUNT(mistakes); i++) {
    fk_table table = {0};
    assert_fails(parse(mistakes[i][0], &table), FK_INVALID, mistakes[i][1]);
    assert_int_equal(table.count, 0);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_written_table_is_sorted_and_reads_back_with_the_latest_row_of_each_problem),
      cmocka_unit_test(one_problem_keeps_a_row_for_each_target),
      cmocka_unit_test(a_table_means_the_same_however_it_was_saved),
      cmocka_unit_test(a_mistake_names_its_line_and_adds_no_row),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
