return {
  name = "sm_75",
  gpus = "T4, RTX 20 series",
  aliases = { "T4", "RTX 2060", "RTX 2070", "RTX 2080", "RTX 2080 Ti" },
  capability = 75,
  features = { "m8n8k4", "m16n8k8", "ldmatrix", "int8" },
  toolkits = { 12, 13 },
  shared_bytes = 64 * 1024,
  sm_shared_bytes = 64 * 1024,
  flops_per_cycle = 1024,
  sm_count = 40,
  l2_bytes = 4 * 1024 * 1024,
  evidence = "compiled; emulated; run on an H100",
}
