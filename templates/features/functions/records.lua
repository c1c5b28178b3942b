-- The records of users' mask and score functions, for the list in templates/features.lua. A variant's `graph` holds
-- both functions, so where it has both, the mask's record declares what they share.
local HEADER = "features/functions/functions.cuh"

local function code()
  return require "templates/features/functions/code"
end

-- A function's registers grow with what it keeps for each row and column.
local function registers_of(graph, result)
  local count = 0
  for _, node in ipairs(code().needed_by(graph, result)) do
    count = count + (node.op == "load" and 4 or 1)
  end
  return 12 + math.min(count, 24)
end

local function reads_tensors(v)
  for _, input in ipairs(v.graph.inputs) do
    if not input.is_scalar then
      return true
    end
  end
  return false
end

local mask = {
  name = "mask_function",
  title = "a mask function",
  is_on = function(v)
    return v.graph and v.graph.mask
  end,
  registers = function(v)
    if not v.skips_blocks or v.pass == "backward" and not v.scores_are_plain then
      return registers_of(v.graph, v.graph.mask)
    end
    -- A surveyed mask keeps nothing from block to block, and it can borrow a score modifier's registers. In a ragged
    -- batch the warp that finds tiles needs more, which it takes from those that compute.
    return v.pass == "backward" and 4 or (v.scores_are_plain and 12 or 4) + (v.is_ragged and 8 or 0)
  end,
  properties = function(v)
    -- A custom mask, a layout and the decode kernel choose their blocks in ways of their own. With wide heads in a
    -- ragged batch, shared memory has no room for the list of blocks.
    local has_own_path = v.is_custom or v.block_sparse or v.pass == "decode"
    local skips_blocks = not (has_own_path or v.is_wide and (v.packed or v.cached))
    return { needs_diagonal = true, reads_early = reads_tensors(v), skips_blocks = skips_blocks }
  end,
  headers = HEADER,
  filter = function(v)
    return ("MaskFunction<functions::Mask, Side, Where, /*IS_SURVEYED=*/%s>"):format(v.skips_blocks)
  end,
  arguments = function(v)
    return code().argument_lines(v)
  end,
}

local score = {
  name = "score_function",
  is_on = function(v)
    return v.graph and v.graph.score
  end,
  check = function(v)
    return v.learns_inputs and v.bias and "bias is not supported beside a score function whose tensors have gradients"
  end,
  registers = function(v)
    return registers_of(v.graph, v.graph.score) + (v.learns_inputs and 20 or 0)
  end,
  properties = function(v)
    local learns = v.pass == "backward" and code().learned_loads(v.graph)[1] ~= nil
    return { needs_diagonal = true, reads_early = reads_tensors(v), has_wild_scores = true, learns_inputs = learns }
  end,
  headers = function(v)
    return not v.graph.mask and HEADER or nil
  end,
  backward_headers = function(v)
    return v.learns_inputs and "features/functions/input_gradient.cuh" or nil
  end,
  modifier = "ScoreFunction<functions::Score, Where>",
  score_gradient_type = function(v)
    return v.learns_inputs and "LearnedInputs" or nil
  end,
  arguments = function(v)
    return not v.graph.mask and code().argument_lines(v) or nil
  end,
  determinism = function(v)
    local refusal = 'require deterministic, deterministic == 0, "the gradients of inputs are added in any order"'
    return v.learns_inputs and refusal or nil
  end,
}

return { mask = mask, score = score }
