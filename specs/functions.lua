-- A gallery of mask and score functions. docs/functions.md explains them. A C program finds each by its name, and
-- passes the tensors and scalars that it reads in fk_args.inputs.
local function variant(name, fields)
  fields.name, fields.target, fields.dtype, fields.head_dim = name, "sm_90a", "bf16", 128
  attention(fields)
end

-- A prefix LM: every token sees its sequence's prompt, and the rest is causal.
local prefix = tensor("prefix", "int32", 1)
variant("prefix_lm", {
  mask = function(b, _, q, k)
    return k <= q or k < prefix[b]
  end,
})

-- Documents that share a row see only themselves, within a window.
local document = tensor("document", "int32", 2)
local reach = scalar("reach", "int32")
variant("documents", {
  mask = function(b, _, q, k)
    return k <= q and q - k < reach and document[b][q] == document[b][k]
  end,
})

-- StreamingLLM: the first four keys, and a window.
variant("streaming", {
  mask = function(_, _, q, k)
    return k <= q and (k < 4 or q - k < reach)
  end,
})

-- Every fourth key of a window. `==` cannot compare a traced value with a number, so this uses eq.
variant("dilated", {
  mask = function(_, _, q, k)
    return abs(q - k) <= reach and eq((q - k) % 4, 0)
  end,
})

-- Longformer: a window, and global tokens that see all and are seen by all.
local is_global = tensor("is_global", "bool", 2)
variant("global_tokens", {
  mask = function(b, _, q, k)
    return abs(q - k) <= reach or is_global[b][q] or is_global[b][k]
  end,
})

-- Chunked attention, as in Llama 4. `within` adds a built-in mask to the function's.
variant("chunks", {
  within = "causal",
  mask = function(_, _, q, k)
    return q // 8192 == k // 8192
  end,
})

-- Whether coordinate k is among the `size` that are nearest to q, on an axis of this length.
local function is_near(q, k, length, size)
  return abs(clamp(q, size // 2, length - 1 - size // 2) - k) <= size // 2
end

-- Neighbourhood attention of 13 x 13 on an image of 64 x 64 tokens.
variant("neighbourhood_2d", {
  mask = function(_, _, q, k)
    return is_near(q // 64, k // 64, 64, 13) and is_near(q % 64, k % 64, 64, 13)
  end,
})

-- Neighbourhood attention of 5 x 9 x 9 on a video of 16 frames of 32 x 32 tokens.
variant("neighbourhood_3d", {
  mask = function(_, _, q, k)
    return is_near(q // 1024, k // 1024, 16, 5)
      and is_near(q // 32 % 32, k // 32 % 32, 32, 9)
      and is_near(q % 32, k % 32, 32, 9)
  end,
})

-- Sliding tiles: the tokens are stored in tiles of 128, on a grid of 16 x 16, and each tile sees 3 x 3 tiles.
variant("sliding_tiles", {
  mask = function(_, _, q, k)
    return is_near(q // 2048, k // 2048, 16, 3) and is_near(q // 128 % 16, k // 128 % 16, 16, 3)
  end,
})

-- Block diffusion: `length` noisy tokens are followed by their clean copies. A noisy block sees itself and the clean
-- blocks before it, and a clean block sees the clean blocks up to itself.
local length = scalar("length", "int32")
variant("block_diffusion", {
  mask = function(_, _, q, k)
    if k < length then
      return q < length and q // 32 == k // 32
    elseif q < length then
      return (k - length) // 32 < q // 32
    end
    return (k - length) // 32 <= (q - length) // 32
  end,
})

-- Gemma 3: text is causal, and the tokens of one image see each other. Text has the image number -1. On a paged cache,
-- q counts from the sequence's first key, so the same function serves prefill and decode.
local image = tensor("image", "int32", 2)
variant("images", {
  cached = true,
  packed = true,
  mask = function(b, _, q, k)
    return k <= q or image[b][q] >= 0 and image[b][q] == image[b][k]
  end,
})

-- A relative position bias, as in T5, with a table of [head, 257] that the backward gives a gradient.
local bias = tensor("bias", "fp32", 2, "learned")
variant("relative", {
  pass = { "forward", "backward" },
  score = function(s, _, h, q, k)
    return s + bias[h][clamp(k - q, -128, 128) + 128]
  end,
})

-- A soft cap, and then ALiBi.
local slope = tensor("slope", "fp32", 1)
variant("capped_alibi", {
  mask = "causal",
  score = function(s, _, h, q, k)
    return 30 * tanh(s / 30) + slope[h] * (k - q)
  end,
})
