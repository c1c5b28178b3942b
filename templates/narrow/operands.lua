-- This module decides how narrow Q, K and V (8 bits or fewer) reach the MMAs. Where the GPU has the instruction, a
-- narrow tensor is multiplied as it is, though V is first "laid out": transposed into the order in which P V reads it.
-- Otherwise the kernel unpacks the tensor to 16 bits.
local util = require "generator/lua/util"

local operands = {}

local function multiplies(v, format)
  local is_offered = format.is_narrow and util.contains(v.target.features, format.instruction)
  return v.pass == "forward" and not v.is_wide and is_offered or false
end

-- Returns whether Q K' and whether P V take narrow operands, in a family that has such MMAs.
function operands.narrow_products(v)
  local of_scores = v.q_format == v.k_format and not v.cached and multiplies(v, v.k_format)
  return of_scores, not v.gathers and multiplies(v, v.v_format)
end

-- Adds the instructions that the narrow MMAs need to `needs`, and returns it.
function operands.add_needs(v, needs)
  local of_scores, of_values = operands.narrow_products(v)
  needs[#needs + 1] = (of_scores or v.k_format.is_integer) and v.k_format.instruction or nil
  needs[#needs + 1] = of_values and v.v_format.instruction or nil
  return needs
end

-- Returns the keys that one MMA step of P V takes.
function operands.value_step(v)
  return 256 // v.v_format.bits
end

-- Returns how many channels of ones follow V's. With them, P V also gives each row's sum of weights.
function operands.total_channels(v)
  return v.family.has_long_blocks and v.family.has_long_blocks(v) and 8 or 0
end

-- Returns the size of a LaidBlock: one block of transposed V, with its scales.
function operands.laid_bytes(v)
  local scale_words = v.v_format.block and (v.tile_kv // v.v_format.block + 3) // 4 or 0
  return (v.v_head_dim + operands.total_channels(v)) * (v.tile_kv * v.v_format.bits // 8 + 4 * scale_words)
end

-- Describes a tensor in the workspace, [batch, head, row, item]. In `rows`, "@" marks a size that is the plan's when
-- the region is sized, and the run's in the strides.
local function scratch(name, bits, items, heads, rows)
  return { name = name, bits = bits, items = items, heads = heads, rows = rows }
end

local function key_blocks(v, block)
  return ("(@kv_len / %d + %s)"):format(block, v.packed and "@batch" or 1)
end

local function add_quantised(v, tensor, format, made)
  local heads, rows = tensor == "q" and "heads" or "kv_heads", tensor == "q" and "@q_len" or "@kv_len"
  local channels, scales = tensor == "v" and v.v_head_dim or v.head_dim, tensor .. "_scales"
  made[#made + 1] = scratch(tensor, format.bits, channels, heads, rows)
  if format.is_integer then
    local groups = ("4 * (%s + 3)"):format(key_blocks(v, 64)) -- with room for a block of 256 keys after the last key
    made[#made + 1] = scratch(scales, 32, 1, heads, tensor == "q" and rows or groups)
  elseif format.block and tensor == "v" then
    made[#made + 1] = scratch(scales, 8, channels, heads, key_blocks(v, format.block))
  elseif format.block then
    made[#made + 1] = scratch(scales, 8, channels // format.block, heads, rows)
  end
  if format.is_narrow and not format.is_integer and format.name ~= "mxfp8" then
    made[#made + 1] = util.merge(scratch(tensor .. "_descale", 32, 1, "kv_heads", "1"), { of_sequences = true })
  end
end

local function scratch_tensors(v, found)
  local made = {}
  for _, tensor in ipairs(v.quantises and { "q", "k", "v" } or {}) do
    if v[tensor .. "_format"].is_narrow or tensor == "v" and found.copies_values then
      add_quantised(v, tensor, v[tensor .. "_format"], made)
    end
  end
  if v.quantises then
    made[#made + 1] = scratch("lse_offsets", 32, found.centres_keys and 1 or 0, "heads", "@q_len")
    made[#made + 1] = scratch("first_products", 32, found.smooths_queries and 1 or 0, "heads", "@q_len")
    made[#made + 1] = scratch("mean_products", 32, found.smooths_queries and 1 or 0, "8 * heads", "@kv_len")
    local centres = scratch("v_centres", 32, found.centres_values and v.v_head_dim or 0, "kv_heads", "1")
    made[#made + 1] = util.merge(centres, { of_sequences = true })
    made[#made + 1] = scratch("shown_keys", 8, found.finds_keys and 1 or 0, "kv_heads", "@kv_len")
  end
  if found.lays_out then
    made[#made + 1] = scratch("laid", 16, operands.laid_bytes(v) // 2, "kv_heads", key_blocks(v, v.tile_kv))
  end
  return made
end

-- Returns the values that the templates take.
function operands.derive(v)
  local found = { narrow_scores = false, lays_out = false, sources = {}, bits = {}, unpacks = {} }
  if not v.dtype then
    return found
  elseif v.family.has_narrow_products then
    found.narrow_scores, found.lays_out = operands.narrow_products(v)
  end
  for tensor, is_multiplied in next, { q = found.narrow_scores, k = found.narrow_scores, v = found.lays_out } do
    local format = v[tensor .. "_format"]
    found.bits[tensor], found.unpacks[tensor] = format.bits, format.is_narrow and not is_multiplied or false
  end
  -- A latent kernel's `q` and `k` have the channels that follow those of `q_v` and `v`.
  local qk_dim = v.head_dim - (v.shares_keys and v.v_head_dim or 0)
  found.channels = { q = qk_dim, k = qk_dim, q_v = v.head_dim - qk_dim, v = v.v_head_dim, o = v.v_head_dim }
  found.qk_columns = found.narrow_scores and v.head_dim * v.k_format.bits // 16 or v.head_dim
  -- Centring K shifts each row's scores, which the softmax ignores, but a nonlinear score modifier would not.
  found.centres_keys = v.quantises and v.k_format.is_narrow and v.scores_are_additive or false
  found.centres_values = v.quantises and v.v_format.is_narrow
  -- The quantiser writes zeros for keys that no query sees, so that attention need not gather the others. A V that
  -- stays in 16 bits is copied for that alone.
  found.finds_keys = v.quantises and (v.has_unread_keys or v.graph and v.graph.mask) and true or false
  found.copies_values = v.quantises and v.has_unread_keys and not v.v_format.is_narrow
  found.smooths_queries = v.quantises and v.k_format.bits == 4
  found.weighs_integers = v.family.weighs_integers and v.family.weighs_integers(v) or false
  found.total_channels = operands.total_channels(v)
  found.scratch_tensors = scratch_tensors(v, found)
  for _, tensor in ipairs(found.scratch_tensors) do
    found.sources[tensor.name] = "made." .. tensor.name
  end
  return found
end

return operands
