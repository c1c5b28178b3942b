-- What an inference engine needs. `--target` builds it for another GPU.
--
--   flashkiln build specs/serving.lua -o serving.fkb

-- A cached forward brings its decode kernels, and the one that appends. They take any page size, or none.
attention {
  target = "sm_90a",
  dtype = "bf16",
  head_dim = 128,
  mask = "causal",
  cached = true,
  packed = true, -- so that one call can mix prefill chunks, single tokens and empty slots
}

-- A padded batch with holes, whose window counts tokens, and which speculates on a tree.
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

-- Latent attention, in which V is the first 512 channels of K.
attention { target = "sm_90a", pass = "decode", dtype = "bf16", head_dim = 576, v_head_dim = 512, cached = true }

attention { target = "sm_90a", pass = "merge" }
