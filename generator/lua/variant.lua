-- A variant is one kernel: problem fields (target, pass, dtype, head_dim, v_head_dim, mask), a family, and
-- tuning fields (tile_q, tile_kv, stages, warps, softmax). Its name holds all of them.
local dtypes = require "specs/dtypes"
local families = require "templates/families"
local targets = require "generator/lua/targets"
local util = require "generator/lua/util"

local variant = {}

local PASS_TAGS = { forward = "fwd" }
local MASKS = { "none", "causal" }

local function problem_name(v)
  local dims = v.v_head_dim == v.head_dim and ("d%d"):format(v.head_dim) or ("d%dv%d"):format(v.head_dim, v.v_head_dim)
  local target = v.target.name:gsub("_", "")
  return ("%s-%s-%s-%s.%s"):format(PASS_TAGS[v.pass] or v.pass, v.dtype.name, dims, v.mask, target)
end

local function full_name(v)
  local softmax = v.softmax == "classic" and "-classic" or ""
  return ("%s.%s-q%d-kv%d-s%d%s"):format(problem_name(v), v.family.name, v.tile_q, v.tile_kv, v.stages, softmax)
end

local function serves(family, v)
  for _, feature in ipairs(family.needs) do
    if not util.contains(v.target.features, feature) then
      return false
    end
  end
  return family.pass == v.pass
end

-- Sets the family, or returns why none can serve the problem.
local function choose_family(v)
  if not PASS_TAGS[v.pass] then
    return ("pass '%s' is not supported yet"):format(v.pass)
  elseif not dtypes[v.dtype.name] then
    return ("dtype '%s' is not supported yet"):format(v.dtype.name)
  elseif not util.contains(MASKS, v.mask) then
    return ("mask '%s' is not supported yet"):format(v.mask)
  end
  for _, family in ipairs(families) do
    if serves(family, v) then
      v.family = family
      return family.check(v)
    end
  end
  return ("no kernel family runs on %s (%s) yet"):format(v.target.name, v.target.gpus)
end

-- Returns the variants for a problem, whose dtype is a name, and for the tuning fields that were asked for;
-- or nil, why there is none, and the problem's name.
function variant.resolve(problem, tuning)
  local base = util.merge(problem, { dtype = dtypes[problem.dtype] or { name = problem.dtype } })
  base.v_head_dim = base.v_head_dim or base.head_dim
  local refusal = choose_family(base)
  if refusal then
    return nil, refusal, problem_name(base)
  end
  local tiled = tuning.tile_q or tuning.tile_kv or tuning.warps or tuning.stages
  local variants = {}
  for i, default in ipairs(tiled and { {} } or base.family.default(base)) do
    local v = util.merge(base, { softmax = "lazy" }, default, tuning)
    v.family.complete(v)
    refusal = v.family.check(v)
    if refusal then
      return nil, refusal, problem_name(base)
    end
    v.name = full_name(v)
    variants[i] = v
  end
  return variants
end

local function positive(digits)
  local number = digits and #digits < 10 and tonumber(digits)
  return number ~= 0 and number or nil
end

-- Returns the variant that a name spells, or nil and why not.
function variant.from_name(name)
  local tag, dtype, dim, v_dim, mask, sm, q, kv, stages, softmax =
    name:match "^(%l+)%-(%w+)%-d(%d+)v?(%d*)%-(%l+)%.sm(%w+)%.%l+%-q(%d+)%-kv(%d+)%-s(%d+)%-?(%l*)$"
  local malformed = ("'%s' is not a variant's name, like fwd-bf16-d128-causal.sm90a.wgmma-q128-kv128-s2"):format(name)
  if not (positive(dim) and positive(q) and positive(kv) and positive(stages)) then
    return nil, malformed
  end
  local problem = { pass = tag, dtype = dtype, head_dim = positive(dim), v_head_dim = positive(v_dim), mask = mask }
  for pass, pass_tag in util.sorted_pairs(PASS_TAGS) do
    problem.pass = pass_tag == tag and pass or problem.pass
  end
  local refusal
  problem.target, refusal = targets.find("sm_" .. sm)
  if refusal then
    return nil, refusal
  end
  local tuning = { tile_q = positive(q), tile_kv = positive(kv), stages = positive(stages), softmax = softmax }
  local variants
  variants, refusal = variant.resolve(problem, tuning)
  if not variants or variants[1].name ~= name then
    return nil, refusal or malformed
  end
  return variants[1]
end

return variant
