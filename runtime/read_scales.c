// Checks the scales and descales of narrow tensors, and stores them as facts.
#include "reader.h"

typedef struct operand {
  const char* name;
  int64_t dtype;
  const fk_tensor *descale, *scales;
  int descale_fact, scales_fact;
  fk_shape shape;
} operand;

static fk_status refuse(int fact, const operand* x) {
  return FK_FAIL(FK_INVALID, "%s is set, but %s is %s, which has none", fk_fact_name(fact), x->name,
                 fk_value_name(FK_FACT_dtype, x->dtype));
}

static fk_status read_operand(int64_t* slots, operand x) {
  if (x.descale->data && !fk_is_narrow(x.dtype)) return refuse(x.descale_fact, &x);
  if (x.scales->data && !fk_has_scales(x.dtype)) return refuse(x.scales_fact, &x);
  const fk_shape descales = {slots[FK_FACT_args_batch], 1, slots[FK_FACT_kv_heads], sizeof(float)};
  if (x.descale->data) FK_TRY(fk_read_tensor(slots, x.descale_fact, x.descale, descales, FK_READ));
  if (!fk_has_scales(x.dtype)) return FK_OK;
  x.shape.alignment = fk_is_integer(x.dtype) ? sizeof(float) : 1;
  if (x.shape.tokens == 1) x.shape.tokens = 2;  // one token may have several rows of scales, so keep the stride
  return fk_read_tensor(slots, x.scales_fact, x.scales, x.shape, FK_READ);
}

fk_status fk_read_scales(const fk_args* args, int64_t* slots) {
#define OPERAND(x, dtype, shape)                                                                                   \
  (operand) {                                                                                                      \
#x, dtype, &args->x##_descale, &args->x##_scales, FK_FACT_args_##x##_descale, FK_FACT_args_##x##_scales, shape \
  }
  const fk_problem p = {
      .dtype = slots[FK_FACT_dtype], .k_dtype = slots[FK_FACT_k_dtype], .v_dtype = slots[FK_FACT_v_dtype]};
  if (slots[FK_FACT_scaled_rows]) return fk_read_scaled_rows(args, slots);
  FK_TRY(fk_check_planned(slots, FK_FACT_args_k_tail, args->k_tail.data, FK_FACT_scaled_rows));
  slots[FK_FACT_args_tiled_scales] = args->tiled_scales != 0;
  FK_TRY(read_operand(slots, OPERAND(q, p.dtype, fk_query_shape(slots, 1))));
  FK_TRY(read_operand(slots, OPERAND(k, fk_k_dtype(&p), fk_key_shape(slots, 1))));
  return read_operand(slots, OPERAND(v, fk_v_dtype(&p), fk_key_shape(slots, 1)));
#undef OPERAND
}
