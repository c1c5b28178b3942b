#include <math.h>

#include "reference.h"
#include "unit.h"

static const fk_dtype DTYPES[] = {FK_DTYPE_FP16, FK_DTYPE_BF16};

TEST(known_codes_have_their_values) {
  assert_true(fk_dtype_decode(FK_DTYPE_FP16, 0x3c00) == 1);
  assert_true(fk_dtype_decode(FK_DTYPE_FP16, 0x0001) == 0x1p-24);
  assert_true(fk_dtype_largest(FK_DTYPE_FP16) == 65504);
  assert_true(fk_dtype_decode(FK_DTYPE_BF16, 0xc020) == -2.5);
  assert_true(fk_dtype_largest(FK_DTYPE_BF16) == 0x1.fep127);
  assert_true(isinf(fk_dtype_round(FK_DTYPE_FP16, 65520)) && isnan(fk_dtype_round(FK_DTYPE_BF16, NAN)));
}

TEST(every_code_survives_and_every_tie_goes_to_even) {
  for (size_t i = 0; i < FK_COUNT(DTYPES); i++) {
    for (uint16_t code = 0; fk_dtype_decode(DTYPES[i], code) < fk_dtype_largest(DTYPES[i]); code++) {
      const double value = fk_dtype_decode(DTYPES[i], code), next = fk_dtype_decode(DTYPES[i], code + 1);
      assert_int_equal(fk_dtype_encode(DTYPES[i], -value), code | 0x8000);
      assert_int_equal(fk_dtype_encode(DTYPES[i], (value + next) / 2), code + code % 2);
      assert_true((next - value) / 2 <= fk_dtype_rounding(DTYPES[i], value));
    }
  }
}

TEST(a_row_worked_by_hand) {
  const float q[] = {1, 2}, k[] = {0, 0, 0.5F, 0.25F}, v[] = {4, 8};
  double weights[2], o[1];
  const fk_row row = {2, 2, 1, q, k, v, log(3)};  // weights 1/4 and 3/4
  assert_true(fabs(fk_reference_row(&row, weights, o) - log(4)) < 1e-14);
  assert_true(fabs(o[0] - 7) < 1e-14);
}

TEST(an_empty_row_is_zero) {
  double weights[1], o[1] = {NAN};
  assert_true(fk_reference_row(&(fk_row){.head_dim = 1, .v_head_dim = 1}, weights, o) == -INFINITY);
  assert_true(o[0] == 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(known_codes_have_their_values),
      cmocka_unit_test(every_code_survives_and_every_tie_goes_to_even),
      cmocka_unit_test(a_row_worked_by_hand),
      cmocka_unit_test(an_empty_row_is_zero),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
