return {
  name = "sm_61",
  gpus = "GTX 10 series, P40",
  aliases = { "P40", "P4", "GTX 1060", "GTX 1070", "GTX 1080", "GTX 1080 Ti" },
  capability = 61,
  features = {},
  toolkits = { 12, 12 },
  shared_bytes = 48 * 1024,
  sm_shared_bytes = 96 * 1024,
  flops_per_cycle = 256,
  sm_count = 28,
  l2_bytes = 2816 * 1024,
  evidence = "compiled; emulated; run on an H100",
}
