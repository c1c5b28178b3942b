return {
  name = "sm_80",
  gpus = "A100",
  capability = 80,
  features = { "mma", "ldmatrix", "cp_async" },
  shared_bytes = 163 * 1024,
  flops_per_cycle = 2048,
  sm_count = 108,
  l2_bytes = 40 * 1024 * 1024,
  evidence = "no kernels yet",
}
