-- Ada: the RTX 40 series, the L4 and the L40S.
--
--   flashkiln build specs/ada.lua -o ada.fkb
attention { target = "sm_89", dtype = "bf16", head_dim = { 64, 128, 256 }, mask = { "none", "causal" } }
attention { target = "sm_89", dtype = "fp16", head_dim = { 64, 128 }, mask = "causal" }
attention { target = "sm_89", pass = "backward", dtype = "bf16", head_dim = { 64, 128 }, mask = "causal" }
