// Launches a forward and a backward from a standalone folder, with nothing but the CUDA toolkit.
//
// Q and K are zero, so each query weighs the keys that it sees equally. With V[j] = j + 1, row i of O is the mean of 1
// to i + 1. With dO = 1 in the last row alone, every row of dV is 1 / TOKENS.
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "kernels/attention.h"

constexpr int TOKENS = 8, DIM = 64;
using Rows = std::vector<__nv_bfloat16>;

static void check(fk_status status) {
  if (status != FK_OK) fprintf(stderr, "%s\n", attention_last_error()), exit(1);
}

static void check(cudaError_t error) {
  if (error != cudaSuccess) fprintf(stderr, "%s\n", cudaGetErrorString(error)), exit(1);
}

static void* allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return memory;
}

// Returns a [token, channel] tensor on the device, in which all of a token's channels have the same value.
static void* tensor(float (*value)(int token) = [](int) { return 0.0f; }) {
  Rows rows(TOKENS * DIM);
  for (int i = 0; i < TOKENS * DIM; i++) rows[i] = __float2bfloat16(value(i / DIM));
  void* data = allocate(sizeof(rows[0]) * rows.size());
  check(cudaMemcpy(data, rows.data(), sizeof(rows[0]) * rows.size(), cudaMemcpyHostToDevice));
  return data;
}

static void print(const char* name, const void* data) {
  Rows rows(TOKENS * DIM);
  check(cudaMemcpy(rows.data(), data, sizeof(rows[0]) * rows.size(), cudaMemcpyDeviceToHost));
  printf("%s:", name);
  for (int token = 0; token < TOKENS; token++) printf(" %g", __bfloat162float(rows[token * DIM]));
  printf("\n");
}

// A real program would allocate one workspace, for its largest problem.
static void launch(const fk_problem& problem, fk_args args) {
  check(attention_workspace_bytes(&problem, &args.workspace_bytes, nullptr));
  args.workspace = allocate(args.workspace_bytes);
  check(attention_launch(&problem, &args));
  check(cudaFree(args.workspace));  // which waits for the kernels
}

int main() {
  fk_problem problem{};
  problem.size = sizeof problem;
  problem.dtype = FK_DTYPE_BF16, problem.head_dim = DIM, problem.mask = FK_MASK_CAUSAL;
  problem.batch = problem.heads = 1, problem.q_len = problem.kv_len = TOKENS;

  fk_args args{};
  args.size = sizeof args;
  check(attention_default_args(&problem, &args));
  args.q.data = tensor(), args.k.data = tensor(), args.v.data = tensor([](int token) { return token + 1.0f; });
  args.o.data = tensor(), args.lse.data = allocate(TOKENS * sizeof(float));
  launch(problem, args);
  print("O", args.o.data);

  problem.pass = FK_PASS_BACKWARD;
  args.d_o.data = tensor([](int token) { return token == TOKENS - 1 ? 1.0f : 0.0f; });
  args.d_q.data = tensor(), args.d_k.data = tensor(), args.d_v.data = tensor();
  launch(problem, args);
  print("dV", args.d_v.data);
}
