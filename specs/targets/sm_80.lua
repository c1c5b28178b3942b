return {
  name = "sm_80",
  gpus = "A100, A30",
  aliases = { "A100", "A800", "A30" },
  capability = 80,
  features = { "m8n8k4", "m16n8k8", "m16n8k16", "ldmatrix", "int8", "int4", "cp_async" },
  toolkits = { 12, 13 },
  shared_bytes = 163 * 1024,
  sm_shared_bytes = 164 * 1024,
  flops_per_cycle = 2048,
  sm_count = 108,
  l2_bytes = 40 * 1024 * 1024,
  evidence = "compiled; emulated; run on an H100",
}
