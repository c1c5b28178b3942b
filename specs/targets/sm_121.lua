return {
  name = "sm_121",
  gpus = "DGX Spark",
  aliases = { "DGX Spark", "GB10" },
  capability = 121,
  architecture = "sm_121a",
  features = {
    "m8n8k4", "m16n8k8", "m16n8k16", "ldmatrix", "int8", "int4", "fp8",
    "cp_async", "tma", "overlap", "vector_atomics", "block_scale",
  },
  toolkits = { 12, 13 },
  shared_bytes = 99 * 1024,
  sm_shared_bytes = 100 * 1024,
  flops_per_cycle = 1024,
  sm_count = 48,
  l2_bytes = 24 * 1024 * 1024,
  evidence = "compiled; emulated",
}
