-- Ampere. One bundle holds all three targets, and each GPU takes its own kernels.
--
--   flashkiln build specs/ampere.lua -o ampere.fkb
attention {
  target = { "sm_80", "sm_86", "sm_87" },
  dtype = { "fp16", "bf16" },
  head_dim = { 64, 128, 256 },
  mask = { "none", "causal" },
}

attention { target = "sm_80", pass = "backward", dtype = "fp16", head_dim = { 64, 128, 256 }, mask = "causal" }
