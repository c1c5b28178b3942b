-- Multi-head latent attention (MLA) and token-sparse attention, as DeepSeek's models use them. docs/latent.md explains
-- each field.
local function deepseek(fields)
  fields.target, fields.dtype = { "sm_80", "sm_90a" }, "bf16"
  fields.head_dim, fields.v_head_dim = 576, 512
  attention(fields)
end

-- Decode and chunked prefill from a paged cache, whose keys have the values in their first 512 channels.
deepseek { latent = true, cached = true, packed = true, mask = "causal" }

-- Each query sees only the keys of its own list. `indices` implies a cache.
deepseek { latent = true, indices = true }

-- The same from FP8 rows that hold their own scales. Each run says where a row's parts lie, so this one kind serves
-- every layout with these head sizes.
deepseek { scaled_rows = true, k_dtype = "e4m3", indices = true }

-- Heads of 512 whose keys and values differ, as in Gemma 4's global layers.
attention { target = "sm_90a", dtype = "bf16", head_dim = 512, mask = "causal" }
