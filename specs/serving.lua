-- The kernels that an inference engine needs. `--target` builds them for another GPU.
--
--   flashkiln build specs/serving.lua -o serving.fkb

-- A cached forward also builds the decode and append kernels. They take a contiguous cache, or pages of any size.
attention {
  target = "sm_90a",
  dtype = "bf16",
  head_dim = 128,
  mask = "causal",
  cached = true,
  packed = true, -- varlen, so that one call can mix prefill chunks, single tokens and empty slots
}

-- An FP8 cache beside 16-bit queries.
attention { target = "sm_90a", dtype = "bf16", k_dtype = "e4m3", head_dim = 256, mask = "causal", cached = true }

-- A padded batch with invalid keys (holes), a window that counts tokens, not slots, and a speculative tree mask.
attention {
  target = "sm_90a",
  pass = "decode",
  dtype = "fp16",
  head_dim = 64,
  mask = "window",
  cached = true,
  holes = true,
  positions = true,
  tree = true,
}

-- Decode with heads of over 256 channels. latent.lua has the kernels for MLA, which load K and V as one.
attention { target = "sm_90a", pass = "decode", dtype = "bf16", head_dim = 576, v_head_dim = 512, cached = true }

attention { target = "sm_90a", pass = "merge" }
