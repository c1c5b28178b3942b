return {
  name = "compute_80",
  gpus = "any later GPU",
  capability = 80,
  architecture = "compute_80", -- PTX, which the driver compiles for its GPU
  notice = "this is a portable kernel; a target record for the GPU would give a faster one",
  features = { "m8n8k4", "m16n8k8", "m16n8k16", "ldmatrix", "int8", "int4", "cp_async" },
  toolkits = { 12, 13 },
  shared_bytes = 99 * 1024,
  sm_shared_bytes = 100 * 1024,
  flops_per_cycle = 1024,
  sm_count = 128,
  l2_bytes = 48 * 1024 * 1024,
  evidence = "compiled; emulated; run on an H100",
}
