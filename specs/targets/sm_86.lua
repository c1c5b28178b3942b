return {
  name = "sm_86",
  gpus = "RTX 30 series, A10",
  aliases = { "A10", "A10G", "A40", "RTX A6000", "RTX 3060", "RTX 3070", "RTX 3080", "RTX 3090" },
  capability = 86,
  features = { "m8n8k4", "m16n8k8", "m16n8k16", "ldmatrix", "int8", "cp_async" },
  toolkits = { 12, 13 },
  shared_bytes = 99 * 1024,
  sm_shared_bytes = 100 * 1024,
  flops_per_cycle = 1024,
  sm_count = 82,
  l2_bytes = 6 * 1024 * 1024,
  evidence = "compiled; emulated",
}
