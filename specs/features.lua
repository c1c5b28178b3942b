-- The instructions that a target record may claim. A family names those that it needs.
return {
  "m8n8k4", -- mma.sync on FP16, from Volta on
  "m16n8k8", -- from Turing on
  "m16n8k16", -- on FP16 and BF16, from Ampere on
  "ldmatrix", -- from Turing on
  "int8", -- mma.sync on INT8, from Turing on
  "fp8", -- mma.sync on E4M3 and E5M2, and conversions, from Ada on
  "cp_async", -- from Ampere on
  "tma", -- from Hopper on
  "overlap", -- programmatic dependent launch, from Hopper on
  "vector_atomics", -- likewise
  "wgmma", -- only sm_90a
  "block_scale", -- mma.sync on MXFP8 and NVFP4; only sm_120a and sm_121a
}
