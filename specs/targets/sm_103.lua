return {
  name = "sm_103",
  gpus = "B300",
  aliases = { "B300", "GB300" },
  capability = 103,
  features = {
    "m8n8k4", "m16n8k8", "m16n8k16", "ldmatrix", "int8", "int4", "fp8",
    "cp_async", "tma", "overlap", "vector_atomics",
  },
  toolkits = { 12, 13 },
  shared_bytes = 227 * 1024,
  sm_shared_bytes = 228 * 1024,
  flops_per_cycle = 8192,
  sm_count = 160,
  l2_bytes = 126 * 1024 * 1024,
  evidence = "compiled; emulated",
}
