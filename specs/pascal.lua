-- Pascal has no tensor cores, so these kernels use FP32 multiply-adds. They need NVRTC 12.
--
--   flashkiln build specs/pascal.lua -o pascal.fkb
attention { target = "sm_61", dtype = "fp16", head_dim = { 64, 128, 256 }, mask = { "none", "causal" } }
attention { target = "sm_61", dtype = "bf16", head_dim = { 64, 128 }, mask = "causal" }
attention { target = "sm_61", pass = "backward", dtype = "fp16", head_dim = { 64, 128 }, mask = "causal" }

-- One bundle can hold many targets, and each GPU takes its own kernels. `--target` builds all of this file for one.
attention { target = "sm_60", dtype = "fp16", head_dim = { 64, 128 }, mask = "causal" }
