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

static const float Q[] = {1, 2}, K[] = {0, 0, 0.5F, 0.25F}, V[] = {4, 8};
static const fk_problem PLAIN = {.dtype = FK_DTYPE_BF16, .head_dim = 2, .v_head_dim = 1};

TEST(a_row_worked_by_hand) {
  double weights[2], o[1];
  const fk_head head = {&PLAIN, 1, 2, Q, K, V, .scale = log(3)};  // weights 1/4 and 3/4
  assert_true(fabs(fk_reference_row(&head, false, 0, weights, o) - log(4)) < 1e-14);
  assert_true(fabs(o[0] - 7) < 1e-14);
}

TEST(an_empty_row_is_zero) {
  double weights[1], o[1] = {NAN};
  assert_true(fk_reference_row(&(fk_head){&PLAIN, .q_len = 1}, false, 0, weights, o) == -INFINITY);
  assert_true(o[0] == 0);
}

// With dO = 1 and dLSE = 2, the loss is O + 2 LSE.
static double loss_of(const fk_head* head, double* lse, double* delta) {
  double weights[2], o[1];
  *lse = fk_reference_row(head, false, 0, weights, o);
  *delta = o[0] - 2;
  return o[0] + 2 * *lse;
}

TEST(gradients_agree_with_differences_of_the_forward_under_every_feature) {
  fk_problem problem = PLAIN;
  problem.soft_cap = problem.alibi = problem.sinks = problem.dropout = 1;
  for (uint64_t salt = 0; salt < 8; salt++) {
    float inputs[] = {1, 2, -1, 0.5F, 0.5F, 0.25F, 4, 8};  // Q, K and V
    double lse = 0, delta = 0, gradients[FK_COUNT(inputs)] = {0};
    const fk_head head = {&problem, 1,   2,   inputs, inputs + 2,  inputs + 6, 0.7,    2,
                          0.3,      0.4, 0.3, salt,   &(float){1}, &lse,       &delta, .plane = 0};
    loss_of(&head, &lse, &delta);
    fk_reference_query_gradient(&head, false, 0, gradients);
    for (int key = 0; key < 2; key++)
      fk_reference_key_gradients(&head, false, key, gradients + 2 + 2 * key, gradients + 6 + key);
    for (size_t i = 0; i < FK_COUNT(inputs); i++) {
      inputs[i] += 0x1p-12F;
      const double above = loss_of(&head, &lse, &delta);
      inputs[i] -= 0x1p-11F;
      assert_true(fabs((above - loss_of(&head, &lse, &delta)) * 0x1p11 - gradients[i]) < 1e-6);
      inputs[i] += 0x1p-12F;
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(known_codes_have_their_values),
      cmocka_unit_test(every_code_survives_and_every_tie_goes_to_even),
      cmocka_unit_test(a_row_worked_by_hand),
      cmocka_unit_test(an_empty_row_is_zero),
      cmocka_unit_test(gradients_agree_with_differences_of_the_forward_under_every_feature),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
