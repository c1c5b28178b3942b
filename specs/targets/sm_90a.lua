return {
  name = "sm_90a",
  gpus = "H100, H200",
  capability = 90,
  features = { "mma", "ldmatrix", "cp_async", "tma", "wgmma" },
  shared_bytes = 227 * 1024, -- the most that one CTA may have
  flops_per_cycle = 4096, -- of one SM, on 16-bit operands with FP32 sums
  sm_count = 132, -- with l2_bytes, what `explain` assumes
  l2_bytes = 50 * 1024 * 1024,
  evidence = "run on an H100",
}
