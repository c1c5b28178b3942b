// What from_bundle.c and from_jit.c do once their runtime has kernels: plan, run, and look at the result.
#pragma once

#include "common.h"

enum { TOKENS = 8, HEAD_DIM = 128 };

// With Q = K = 0 and V[j] = j + 1, causal attention gives the running means 1, 1.5, 2, ...
static void attend(fk_runtime* runtime) {
  const fk_problem problem = {
      .size = sizeof problem,
      .dtype = FK_DTYPE_BF16,
      .head_dim = HEAD_DIM,
      .heads = 1,
      .batch = 1,
      .q_len = TOKENS,
      .kv_len = TOKENS,
      .mask = FK_MASK_CAUSAL,
  };
  fk_plan* plan;
  check(fk_plan_create(runtime, &problem, &plan));

  fk_args args = {.size = sizeof args};
  check(fk_default_args(plan, &args));
  args.workspace_bytes = fk_plan_workspace_bytes(plan);
  check(fk_device_alloc(0, args.workspace_bytes, &args.workspace));

  uint16_t rows[TOKENS][HEAD_DIM] = {0};
  check(fk_device_alloc(0, sizeof rows, &args.q.data));
  check(fk_device_alloc(0, sizeof rows, &args.v.data));
  check(fk_device_alloc(0, sizeof rows, &args.o.data));
  check(fk_device_copy(0, args.q.data, rows, sizeof rows));
  args.k = args.q;
  for (int j = 0; j < TOKENS; j++) {
    for (int c = 0; c < HEAD_DIM; c++) rows[j][c] = to_bf16((float)j + 1);
  }
  check(fk_device_copy(0, args.v.data, rows, sizeof rows));

  check(fk_run(plan, &args));

  check(fk_device_copy(0, rows, args.o.data, sizeof rows));
  printf("%s gave", fk_plan_variant(plan));
  for (int i = 0; i < TOKENS; i++) printf(" %g", from_bf16(rows[i][0]));
  printf("\n");

  void* const buffers[] = {args.q.data, args.v.data, args.o.data, args.workspace};
  for (int i = 0; i < 4; i++) check(fk_device_free(0, buffers[i]));
  fk_plan_destroy(plan);
}
