-- The instructions that a target record may claim in its `features`. A kernel family names those that it needs.
return {
  "m8n8k4", -- mma.sync on FP16, from Volta on
  "m16n8k8", -- from Turing on
  "m16n8k16", -- on FP16 and BF16, from Ampere on
  "ldmatrix", -- from Turing on
  "int8", -- mma.sync on INT8, from Turing on
  "int4", -- mma.sync on INT4, from Turing on
  "fp8", -- mma.sync on E4M3 and E5M2, and conversions, from Ada on
  "cp_async", -- from Ampere on
  "tma", -- from Hopper on
  "overlap", -- programmatic dependent launch, from Hopper on
  "vector_atomics", -- atomic adds of vectors, from Hopper on
  "wgmma", -- only sm_90a
  "block_scale", -- mma.sync on MXFP8 and NVFP4; only sm_120a and sm_121a

  -- The architectures that have each instruction. With `needs_suffix`, only those whose name ends in "a" or "f" do.
  -- On those listed in `imitate`, ptxas builds it from other instructions, so it is correct but no faster.
  architectures = {
    m8n8k4 = { first = 70 },
    m16n8k8 = { first = 75 },
    m16n8k16 = { first = 80 },
    ldmatrix = { first = 75 },
    int8 = { first = 75 },
    int4 = { first = 75, imitate = { 90, 100, 103, 107, 110, 120, 121 } },
    fp8 = { first = 89, imitate = { 90, 100, 103, 107, 110 } },
    cp_async = { first = 80 },
    tma = { first = 90 },
    overlap = { first = 90 },
    vector_atomics = { first = 90 },
    wgmma = { first = 90, last = 90, needs_suffix = true },
    block_scale = { first = 120, needs_suffix = true },
  },
}
