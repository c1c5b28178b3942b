-- The kernels in generated/: one of each kind that the templates can produce.
-- After a change to a template: cmake --build build --target regenerate
local function hopper(fields)
  fields.target = "sm_90a"
  attention(fields)
end

hopper { dtype = "bf16", head_dim = 128, mask = "causal", tile = { q = 192, kv = 64 } }
hopper { dtype = "fp16", head_dim = 64, tile = { q = 192, kv = 128 } }
hopper { dtype = "bf16", head_dim = 256, mask = "causal", tile = { q = 128, kv = 64 } } -- one shared O buffer
hopper { dtype = "bf16", head_dim = 192, v_head_dim = 128, tile = { q = 128, kv = 128 } }
hopper { dtype = "fp16", head_dim = 72, mask = "causal", warps = 4, softmax = "classic" } -- one consumer, no ping-pong

attention { target = "sm_61", dtype = "bf16", head_dim = 64, mask = "causal" }
attention { target = "sm_70", dtype = "fp16", head_dim = 128, mask = "causal" }
attention { target = "sm_75", dtype = "fp16", head_dim = 64 }
attention { target = "sm_80", dtype = "bf16", head_dim = 128, mask = "causal" }
attention { target = "sm_100", dtype = "bf16", head_dim = 128, mask = "causal", family = "tcgen05" }
attention { target = "sm_120", dtype = "fp16", head_dim = 128, loader = "tma" }

hopper { pass = "backward", dtype = "bf16", head_dim = 128, mask = "causal", warps = 8, dq = { "swept", "fused" } }
hopper { pass = "backward", dtype = "bf16", head_dim = 256, out_dtype = "fp32", warps = 8 } -- dK, dV: a launch each

attention { target = { "sm_61", "sm_70", "sm_75" }, pass = "backward", dtype = "fp16", head_dim = 64, mask = "causal" }

-- These kernels have every feature at once.
attention {
  target = { "sm_80", "sm_90a" },
  pass = { "forward", "backward" },
  dtype = "fp16",
  head_dim = 64,
  mask = "window",
  packed = true,
  soft_cap = true,
  alibi = true,
  sinks = true,
  dropout = true,
}

-- A cached forward also builds the decode and append kernels; a custom mask also builds the kernel that prepares it.
hopper { dtype = "bf16", head_dim = 128, mask = "causal", packed = true, cached = true }
hopper { pass = { "forward", "backward" }, dtype = "bf16", head_dim = 64, mask = "custom_causal", bias = true }
hopper { pass = "merge" }

attention {
  target = "sm_75",
  pass = "decode",
  dtype = "fp16",
  head_dim = 64,
  mask = "window",
  holes = true,
  positions = true,
  tree = true,
  tile = { q = 16, kv = 32 },
}
attention { target = "sm_80", dtype = "bf16", head_dim = 576, v_head_dim = 512 } -- one launch for each half of V

-- Low precision: FP8 inputs to FP8 MMAs, an FP8 cache converted to 16 bits, and 16-bit inputs quantised first.
hopper { dtype = "e4m3", head_dim = 128, mask = "causal" }
hopper { pass = "decode", dtype = "bf16", k_dtype = "e4m3", head_dim = 64, cached = true, tile = { q = 16 } }
attention { target = "sm_120", dtype = "bf16", precision = "nvfp4", head_dim = 64, mask = "causal", packed = true }

-- Heads of over 256 channels: latent attention by lists of keys.
hopper { dtype = "bf16", head_dim = 576, v_head_dim = 512, latent = true, indices = true }
