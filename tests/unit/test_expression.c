#include <inttypes.h>

#include "expression.h"
#include "unit.h"

static fk_status evaluate(const char* source, int64_t q_len, int64_t kv_len, int64_t* value) {
  fk_program program;
  fk_scope scope;
  fk_text text = {source, source + strlen(source)};
  fk_slot slot = 0;
  fk_scope_begin(&scope, &program);
  const fk_status status = fk_expression_parse(&scope, &text, &slot);
  int64_t slots[FK_MAX_SLOTS];
  fk_program_plan(&program, &(fk_facts){.value = {[FK_FACT_q_len] = q_len, [FK_FACT_kv_len] = kv_len}}, slots);
  *value = slots[slot];
  fk_scope_end(&scope);
  fk_program_free(&program);
  return status;
}

static int64_t value_of(const char* source, int64_t q_len, int64_t kv_len) {
  int64_t value = 0;
  assert_ok(evaluate(source, q_len, kv_len, &value));
  return value;
}

TEST(operators_bind_as_in_c) {
  assert_int_equal(value_of("2 + 3 * 4", 0, 0), 14);
  assert_int_equal(value_of("(2 + 3) * 4", 0, 0), 20);
  assert_int_equal(value_of("20 - 5 - 3", 0, 0), 12);
  assert_int_equal(value_of("100 / 7 * 7 + 100 % 7", 0, 0), 100);
  assert_int_equal(value_of("1 or 1 and 0", 0, 0), 1);
  assert_int_equal(value_of("q_len <= 4 and kv_len > 4 and q_len != kv_len", 4, 5), 1);
  assert_int_equal(value_of("select(within(q_len, 1, 3), 10, max(min(kv_len, 7), 2))", 4, 9), 7);
  assert_int_equal(value_of("bottom_right + bf16", 0, 0), FK_DIAGONAL_BOTTOM_RIGHT + FK_DTYPE_BF16);
}

__extension__ typedef __int128 wide;

static int64_t clamp(wide x) { return x > INT64_MAX ? INT64_MAX : x < INT64_MIN ? INT64_MIN : (int64_t)x; }

static int64_t any_integer(uint64_t* random) {
  static const int64_t edges[] = {0, 1, -1, 2, 16, INT64_MAX, INT64_MIN};
  if (next_random(random) % 3 == 0) return edges[next_random(random) % FK_COUNT(edges)];
  const uint64_t high = next_random(random) << 32;
  return (int64_t)(high ^ next_random(random)) >> next_random(random) % 64;
}

TEST(arithmetic_saturates_and_never_traps) {
  uint64_t random = 1;
  for (int i = 0; i < 3000; i++) {
    const int64_t a = any_integer(&random), b = any_integer(&random);
    assert_int_equal(value_of("q_len + kv_len", a, b), clamp((wide)a + b));
    assert_int_equal(value_of("q_len - kv_len", a, b), clamp((wide)a - b));
    assert_int_equal(value_of("q_len * kv_len", a, b), clamp((wide)a * b));
    assert_int_equal(value_of("q_len / kv_len", a, b), b ? clamp((wide)a / b) : 0);
    assert_int_equal(value_of("q_len % kv_len", a, b), b ? clamp((wide)a % b) : 0);
    if (a >= 0 && b > 0) assert_int_equal(value_of("ceil_div(q_len, kv_len)", a, b), clamp(((wide)a + b - 1) / b));
  }
}

TEST(mistakes_are_named) {
  int64_t value = 0;
  assert_fails(evaluate("q_length + 1", 0, 0, &value), FK_INVALID, "unknown name 'q_length'");
  assert_fails(evaluate("floor(1, 2)", 0, 0, &value), FK_INVALID, "unknown function 'floor'");
  assert_fails(evaluate("min(1)", 0, 0, &value), FK_INVALID, "min takes 2 arguments");
  assert_fails(evaluate("(1 + 2", 0, 0, &value), FK_INVALID, "')' is missing");
  assert_fails(evaluate("1 +", 0, 0, &value), FK_INVALID, "a number or a name is missing");
  assert_fails(evaluate("9223372036854775808", 0, 0, &value), FK_INVALID, "not a 64-bit integer");
  char deep[4000] = "";
  memset(deep, '(', sizeof deep - 1);
  assert_fails(evaluate(deep, 0, 0, &value), FK_INVALID, "nests deeper");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(operators_bind_as_in_c),
      cmocka_unit_test(arithmetic_saturates_and_never_traps),
      cmocka_unit_test(mistakes_are_named),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
