return {
  name = "sm_89",
  gpus = "RTX 40 series, L40S",
  aliases = { "L4", "L40", "L40S", "RTX 4060", "RTX 4070", "RTX 4080", "RTX 4090" },
  capability = 89,
  features = { "m8n8k4", "m16n8k8", "m16n8k16", "ldmatrix", "int8", "fp8", "cp_async" },
  toolkits = { 12, 13 },
  shared_bytes = 99 * 1024,
  sm_shared_bytes = 100 * 1024,
  flops_per_cycle = 1024,
  sm_count = 128,
  l2_bytes = 72 * 1024 * 1024,
  evidence = "compiled; emulated; run on an H100",
}
