return {
  name = "sm_90a",
  gpus = "H100, H200",
  aliases = { "H100", "H200", "H800", "H20", "GH200" },
  capability = 90,
  architecture = "sm_90a",
  features = {
    "m8n8k4", "m16n8k8", "m16n8k16", "ldmatrix", "int8", "int4", "fp8",
    "cp_async", "tma", "overlap", "vector_atomics", "wgmma",
  },
  toolkits = { 12, 13 },
  shared_bytes = 227 * 1024,
  sm_shared_bytes = 228 * 1024,
  flops_per_cycle = 4096,
  sm_count = 132,
  l2_bytes = 50 * 1024 * 1024,
  evidence = "run on its own GPU (H100)",
}
