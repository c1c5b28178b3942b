-- The V100. Its tensor cores take only FP16; BF16 is right too, but runs on FP32 multiply-adds. Needs NVRTC 12.
--
--   flashkiln build specs/volta.lua -o volta.fkb
attention { target = "sm_70", dtype = "fp16", head_dim = { 64, 128, 256 }, mask = { "none", "causal" } }
attention { target = "sm_70", dtype = "bf16", head_dim = { 64, 128 }, mask = "causal" }
attention { target = "sm_70", pass = "backward", dtype = "fp16", head_dim = { 64, 128 }, mask = "causal" }
