return {
  name = "sm_60",
  gpus = "P100",
  aliases = { "P100" },
  capability = 60,
  features = {},
  toolkits = { 12, 12 },
  shared_bytes = 48 * 1024,
  sm_shared_bytes = 64 * 1024,
  flops_per_cycle = 128,
  sm_count = 56,
  l2_bytes = 4 * 1024 * 1024,
  evidence = "compiled; emulated",
}
