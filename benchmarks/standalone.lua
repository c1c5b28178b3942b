-- The kernels for the problems of standalone.tsv.
attention { target = "native", pass = { "forward", "backward" }, dtype = "bf16", head_dim = 128, mask = "causal" }
attention { target = "native", pass = "decode", dtype = "bf16", head_dim = 128, cached = true }
