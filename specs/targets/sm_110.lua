return {
  name = "sm_110",
  gpus = "Jetson Thor",
  aliases = { "Thor", "Jetson Thor" },
  capability = 110,
  architecture = "sm_110a",
  features = {
    "m8n8k4", "m16n8k8", "m16n8k16", "ldmatrix", "int8", "int4", "fp8",
    "cp_async", "tma", "overlap", "vector_atomics",
  },
  toolkits = { 13, 13 },
  shared_bytes = 227 * 1024,
  sm_shared_bytes = 228 * 1024,
  tensor_columns = 512,
  flops_per_cycle = 8192,
  sm_count = 20,
  l2_bytes = 32 * 1024 * 1024,
  evidence = "compiled; emulated; its tcgen05 kernels have never run on a GPU",
}
