return {
  name = "sm_120",
  gpus = "RTX 50 series, RTX PRO 6000",
  aliases = { "RTX 5060", "RTX 5070", "RTX 5080", "RTX 5090", "RTX PRO 6000" },
  capability = 120,
  architecture = "sm_120a",
  features = {
    "m8n8k4", "m16n8k8", "m16n8k16", "ldmatrix", "int8", "int4", "fp8",
    "cp_async", "tma", "overlap", "vector_atomics", "block_scale",
  },
  toolkits = { 12, 13 },
  shared_bytes = 99 * 1024,
  sm_shared_bytes = 100 * 1024,
  flops_per_cycle = 1024,
  geforce_flops_per_cycle = 512,
  sm_count = 170,
  l2_bytes = 96 * 1024 * 1024,
  evidence = "compiled; emulated; run on an H100",
}
