-- The records of users' mask and score functions, for the list in templates/features.lua. A variant's `graph` holds
-- both functions, so where it has both, the mask's record declares what they share.
local HEADER = "features/functions/functions.cuh"

local function code()
  return require "templates/features/functions/code"
end

-- A function's registers grow with what it keeps for each row and column.
local function registers_of(result)
  local seen, count = {}, 0
  local function visit(node)
    if not seen[node] then
      seen[node], count = true, count + (node.op == "load" and 4 or node[1] and 1 or 0)
      for _, operand in ipairs(node) do
        visit(operand)
      end
    end
  end
  visit(result)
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

local function learns(v)
  return v.pass == "backward" and code().learned_loads(v.graph)[1] ~= nil
end

local mask = {
  name = "mask_function",
  title = "a mask function",
  is_on = function(v)
    return v.graph and v.graph.mask
  end,
  refuses = "precision",
  registers = function(v)
    return registers_of(v.graph.mask) + (v.skips_blocks and v.is_ragged and 8 or 0) -- the dealer takes some
  end,
  properties = function(v)
    -- A custom mask and decode have paths of their own. Wide heads in a ragged batch leave no shared memory for one.
    local skips_blocks = not (v.is_custom or v.pass == "decode" or v.is_wide and (v.packed or v.cached))
    return { needs_diagonal = true, reads_early = reads_tensors(v), skips_blocks = skips_blocks }
  end,
  headers = HEADER,
  filter = "MaskFunction<functions::Mask, Where>",
  arguments = function(v)
    return code().argument_lines(v.graph, v.skips_blocks and code().summarised(v.graph) or {})
  end,
}

local score = {
  name = "score_function",
  title = "a score function",
  is_on = function(v)
    return v.graph and v.graph.score
  end,
  check = function(v)
    return learns(v) and v.bias and "bias is not supported beside a score function whose tensors have gradients"
  end,
  registers = function(v)
    return registers_of(v.graph.score) + (learns(v) and 20 or 0)
  end,
  properties = function(v)
    return { needs_diagonal = true, reads_early = reads_tensors(v), has_wild_scores = true, learns_inputs = learns(v) }
  end,
  headers = function(v)
    return not v.graph.mask and HEADER or nil
  end,
  backward_headers = function(v)
    return learns(v) and "features/functions/input_gradient.cuh" or nil
  end,
  modifier = "ScoreFunction<functions::Score, Where>",
  score_gradient_type = function(v)
    return learns(v) and "LearnedInputs" or nil
  end,
  arguments = function(v)
    return not v.graph.mask and code().argument_lines(v.graph, {}) or nil
  end,
  determinism = function(v)
    return learns(v) and 'require deterministic, deterministic == 0, "the gradients of inputs are added in any order"'
      or nil
  end,
}

return { mask = mask, score = score }
