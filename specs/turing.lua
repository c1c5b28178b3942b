-- The T4 and the RTX 20 series. As on Volta, only FP16 uses the tensor cores.
--
--   flashkiln build specs/turing.lua -o turing.fkb
attention { target = "sm_75", dtype = "fp16", head_dim = { 64, 128, 256 }, mask = { "none", "causal" } }
attention { target = "sm_75", dtype = "bf16", head_dim = { 64, 128 }, mask = "causal" }
attention { target = "sm_75", pass = "backward", dtype = "fp16", head_dim = { 64, 128 }, mask = "causal" }
