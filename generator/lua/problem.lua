-- This module handles a variant's problem fields: target, pass, the dtypes, head_dim, v_head_dim, mask and the
-- features. It decides which go together, what follows from them, and how a name spells them.
local features = require "templates/features"
local formats = require "generator/lua/formats"
local passes = require "templates/passes"
local util = require "generator/lua/util"

local problem = { MASKS = { "none", "causal", "window", "custom", "custom_causal" } }

local WIDEST_SLICE = 256 -- the most channels of V whose accumulator one warp can hold; larger heads are "wide"

local graphs = {}

local function read_graph(text)
  graphs[text] = graphs[text] or assert(host.read_graph(text))
  return graphs[text]
end

function problem.name(p)
  local target = p.target.name:gsub("_", "")
  if passes.by_name[p.pass].is_helper then
    return p.pass .. "." .. target
  end
  local dims = p.v_head_dim == p.head_dim and ("d%d"):format(p.head_dim) or ("d%dv%d"):format(p.head_dim, p.v_head_dim)
  local parts = { passes.by_name[p.pass].tag, p.dtype.name, dims, p.mask }
  for _, feature in ipairs(features.SWITCHES) do
    parts[#parts + 1] = p[feature] and feature or nil
  end
  formats.add_words(p, parts)
  parts[#parts + 1] = p.graph and ("fn%015x"):format(p.graph.id) or nil
  return table.concat(parts, "-") .. "." .. target
end

function problem.positive(digits)
  local number = digits and #digits < 10 and tonumber(digits)
  return number and util.count("", number, 65536) or nil
end

-- Returns the fields that the part of a name before its target spells, or nil. Of functions it spells only the id.
function problem.read_name(text)
  if passes.by_name[text] and passes.by_name[text].is_helper then
    return { pass = text }
  end
  local tag, dtype, dim, v_dim, mask, extras = text:match "^(%l+)%-(%w+)%-d(%d+)v?(%d*)%-([%l_]+)(.*)$"
  local p = { dtype = dtype, mask = mask, head_dim = problem.positive(dim), v_head_dim = problem.positive(v_dim) }
  for _, pass in ipairs(passes.NAMES) do
    p.pass = tag and passes.by_name[pass].tag == tag and pass or p.pass
  end
  for word in (extras or ""):gmatch "[^-]+" do
    p[word] = util.contains(features.SWITCHES, word) or p[word]
    formats.read_word(p, word)
    p.has_functions = p.has_functions or word:match "^fn%x+$" ~= nil
  end
  return p.pass and p.head_dim and util.contains(problem.MASKS, mask) and p or nil
end

-- Returns a copy of the problem with records in place of dtype names, the defaults filled in, and the derived fields
-- that the families and templates read.
function problem.complete(given)
  if passes.by_name[given.pass].is_helper then
    return { pass = given.pass, target = given.target, dtype = false, graph = false }
  end
  local p = util.merge(given)
  formats.complete(p)
  p.v_head_dim = p.v_head_dim or p.head_dim
  p.is_wide = math.max(p.head_dim, p.v_head_dim) > WIDEST_SLICE
  p.is_custom = p.mask == "custom" or p.mask == "custom_causal"
  p.has_upper = p.mask ~= "none" and p.mask ~= "custom"
  p.has_lower = p.mask == "window" and not p.positions -- with positions, a key's index does not bound the window
  p.slice_dim = p.v_head_dim > WIDEST_SLICE and p.v_head_dim // 2 or p.v_head_dim
  p.graph = p.graph_text and read_graph(p.graph_text) or false
  features.complete(p)
  return p
end

-- Returns why no kernel can serve the problem, or nothing.
function problem.check(p)
  local refusal = formats.check(p)
  if refusal then
    return refusal
  end
  for field, widest in util.sorted_pairs(passes.by_name[p.pass].widest) do
    if p[field] % 8 ~= 0 or p[field] > widest then
      return ("%s is %d; it must be a multiple of 8, at most %d"):format(field, p[field], widest)
    end
  end
  if p.slice_dim % 8 ~= 0 then
    return ("v_head_dim is %d; above %d it must be a multiple of 16"):format(p.v_head_dim, WIDEST_SLICE)
  end
  return features.check(p)
end

-- Returns the other problems whose kernels a program needs with this one: decode and append for a cache, and
-- prepare_mask for a custom mask.
function problem.companions(given)
  local found, complete = {}, problem.complete(given)
  local cached = complete.cached
  if cached and given.pass == "forward" and not complete.skips_blocks then
    found[#found + 1] = util.merge(given, { pass = "decode" })
  end
  found[#found + 1] = cached and { pass = "append", target = given.target } or nil
  found[#found + 1] = given.mask:match "custom" and { pass = "prepare_mask", target = given.target } or nil
  return found
end

return problem
