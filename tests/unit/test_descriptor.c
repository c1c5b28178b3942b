#include "descriptor.h"
#include "unit.h"

static fk_status parse(const char* text, fk_descriptor* descriptor) {
  return fk_descriptor_parse(text, strlen(text), "a.launch", descriptor);
}

static const char FIELDS[] = HEAD("a-b.c")
    "step kernel  # a comment\r\n"
    "  int first = 1\n"
    "  float* second = args.lse.data\n"
    "  u16 third = 3\n"
    "  TensorMap fourth = args.q.data, 2, 128\n"
    "    axis 64, 2, 64\n"
    "  float fifth = args.scale\n"
    "require args.q_len, args.q_len < 5, \"it must be below 5\"";

TEST(fields_are_laid_out_as_in_c) {
  struct expected {
    int first;
    float* second;
    uint16_t third;
    _Alignas(128) char fourth[128];
    float fifth;
  };
  fk_descriptor d;
  assert_ok(parse(FIELDS, &d));
  assert_string_equal(d.name, "a-b.c");
  assert_int_equal(d.steps[0].scalars[1].offset, offsetof(struct expected, second));
  assert_int_equal(d.steps[0].scalars[2].offset, offsetof(struct expected, third));
  assert_int_equal(d.steps[0].maps[0].offset, offsetof(struct expected, fourth));
  assert_int_equal(d.steps[0].scalars[3].offset, offsetof(struct expected, fifth));
  assert_int_equal(d.requirements[0].stage, FK_AT_RUN);
  fk_descriptor_free(&d);
}

TEST(mistakes_name_the_line) {
  fk_descriptor d;
  assert_fails(parse("format 2\n", &d), FK_INVALID, "a.launch:1: format is 2");
  assert_fails(parse("variant a\n", &d), FK_INVALID, "the first line must be 'format'");
  assert_fails(parse(HEAD("a"), &d), FK_INVALID, "needs a variant, a target and a step");
  assert_fails(parse(HEAD("a") "grid 1\n", &d), FK_INVALID, "a.launch:4: 'grid' must follow a step");
  assert_fails(parse(HEAD("a") "step k\ngird 1\n", &d), FK_INVALID, "a.launch:5: unknown keyword 'gird'");
  assert_fails(parse(HEAD("a") "step k\ngrid 1 2\n", &d), FK_INVALID, "unexpected '2'");
  assert_fails(parse(HEAD("a") "let heads = 1\n", &d), FK_INVALID, "'heads' is already defined");
  assert_fails(parse(HEAD("a") "region r scratch = args.q_len\n", &d), FK_INVALID, "cannot depend on args");
  assert_fails(parse(HEAD("a") "step k\ncluster args.batch\n", &d), FK_INVALID, "cannot depend on args");
  assert_fails(parse(HEAD("a") "match args.q_len = 1\n", &d), FK_INVALID, "not a fact of the problem");
}

TEST(damaged_text_is_refused_with_its_place_or_evaluates) {
  uint64_t random = 2;
  int refused = 0;
  for (int i = 0; i < 5000; i++) {
    char text[sizeof FIELDS];
    memcpy(text, FIELDS, sizeof text);
    text[next_random(&random) % sizeof text] = (char)next_random(&random);
    fk_descriptor d;
    int64_t slots[FK_MAX_SLOTS];
    if (fk_descriptor_parse(text, sizeof text - 1 - next_random(&random) % 2 * 20, "a.launch", &d)) {
      assert_memory_equal(fk_last_error(), "a.launch:", 9);
      refused++;
      continue;
    }
    fk_program_plan(&d.program, &(fk_facts){0}, slots);
    fk_program_run(&d.program, FK_AT_RUN, slots);
    fk_descriptor_free(&d);
  }
  assert_in_range(refused, 2500, 4900);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(fields_are_laid_out_as_in_c),
      cmocka_unit_test(mistakes_name_the_line),
      cmocka_unit_test(damaged_text_is_refused_with_its_place_or_evaluates),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
