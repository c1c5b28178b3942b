-- Ampere: the A100, the RTX 30 series and Jetson Orin.
--
--   flashkiln build specs/ampere.lua -o ampere.fkb
attention { target = "sm_80", dtype = "bf16", head_dim = { 64, 128, 256 }, mask = { "none", "causal" } }
attention { target = "sm_80", dtype = "fp16", head_dim = { 64, 128 }, mask = "causal" }
attention { target = "sm_80", pass = "backward", dtype = "bf16", head_dim = { 64, 128 }, mask = "causal" }

-- One bundle can hold many targets, and each GPU takes its own kernels. `--target` builds all of this file for one.
attention { target = { "sm_86", "sm_87" }, dtype = "bf16", head_dim = { 64, 128 }, mask = "causal" }
