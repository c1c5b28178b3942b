-- Low precision. docs/precision.md says which mode to pick.
--
--   flashkiln build specs/precision.lua -o precision.fkb

-- BF16 in and out. The variant quantises to `precision` in its workspace.
attention { target = "sm_90a", dtype = "bf16", head_dim = 128, precision = "e4m3" }
attention { target = "sm_120", dtype = "bf16", head_dim = 128, precision = "nvfp4" }

-- Tensors that are quantised already. V may have a dtype of its own.
attention { target = "sm_90a", dtype = "e4m3", head_dim = 256, mask = "causal" }
attention { target = "sm_121", dtype = "mxfp8", v_dtype = { "mxfp8", "bf16" }, head_dim = 128 }

-- 16-bit queries on an FP8 cache.
attention { target = "sm_90a", pass = "decode", dtype = "bf16", k_dtype = "e4m3", head_dim = 128, cached = true }
