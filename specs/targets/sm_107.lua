return {
  name = "sm_107",
  gpus = "Rubin",
  aliases = { "Rubin", "VR200" },
  capability = 107,
  architecture = "sm_100", -- sm_100 cubins run on all of 10.x, and CUDA before 13.4 knows no sm_107
  features = {
    "m8n8k4", "m16n8k8", "m16n8k16", "ldmatrix", "int8", "int4", "fp8",
    "cp_async", "tma", "overlap", "vector_atomics",
  },
  toolkits = { 12, 13 },
  shared_bytes = 227 * 1024,
  sm_shared_bytes = 228 * 1024,
  flops_per_cycle = 8192,
  sm_count = 224,
  l2_bytes = 126 * 1024 * 1024, -- assumed to be the B200's
  evidence = "compiled; emulated",
}
