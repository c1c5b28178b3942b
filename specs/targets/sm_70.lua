return {
  name = "sm_70",
  gpus = "V100",
  aliases = { "V100" },
  capability = 70,
  features = { "m8n8k4" },
  toolkits = { 12, 12 },
  shared_bytes = 96 * 1024,
  sm_shared_bytes = 96 * 1024,
  flops_per_cycle = 1024,
  sm_count = 80,
  l2_bytes = 6 * 1024 * 1024,
  evidence = "compiled; emulated; run on an H100",
}
