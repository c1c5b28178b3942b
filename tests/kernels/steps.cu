// Three kernels for steps.launch, which sizes everything from the SM count.
#include "ptx/base.cuh"

struct Arguments {
  u32 *numbers, *counter;
  float* results;
  u32 count;
};

// CTA i writes i + 1. All but the first also count themselves.
extern "C" __global__ void number(const __grid_constant__ Arguments args) {
  if (thread_index() != 0) return;
  args.numbers[cta_index()] = cta_index() + 1;
  if (cta_index() > 0) count_up_to(args.counter, ~0u);
}

extern "C" __global__ void total(const __grid_constant__ Arguments args) {
  if (thread_index() != 0) return;
  u32 sum = 0;
  for (u32 i = 0; i < args.count; i++) sum += args.numbers[i];
  args.results[0] = sum;
  args.results[1] = *args.counter;
  *args.counter = 0;
}

extern "C" __global__ void mark(const __grid_constant__ Arguments args) { args.results[2] = args.count; }
