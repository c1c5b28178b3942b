-- This module resolves and names variants. A variant is one kernel: a problem, a family, and tuning fields (tile_q,
-- tile_kv, stages, warps, loader, softmax, and in the backward dq). Its name holds all of them.
local advice = require "generator/lua/advice"
local passes = require "templates/passes"
local problem = require "generator/lua/problem"
local targets = require "generator/lua/targets"
local util = require "generator/lua/util"

local variant = {
  LOADERS = { "registers", "cp_async", "tma" },
  SOFTMAXES = { "lazy", "classic" },
  DQS = { "swept", "fused" },
  TUNING_FIELDS = { "family", "tile_q", "tile_kv", "stages", "warps", "loader", "softmax", "dq" },
}

local TAGS = { tile_q = "q", tile_kv = "kv", stages = "s", warps = "w" }

local function full_name(v)
  local parts = { v.family.name }
  for _, field in ipairs(v.family.tags) do
    parts[#parts + 1] = TAGS[field] .. v[field]
  end
  parts[#parts + 1] = v.loader ~= v.usual_loader and v.loader or nil
  parts[#parts + 1] = v.softmax == "classic" and v.softmax or nil
  parts[#parts + 1] = v.dq == "fused" and v.dq or nil
  return problem.name(v) .. "." .. table.concat(parts, "-")
end

-- Returns the variant's index among its family's default tilings, or nil.
local function default_rank(v)
  if v.softmax ~= "lazy" or v.loader ~= v.usual_loader then
    return nil
  end
  for rank, default in ipairs(v.family.default(v)) do
    if full_name(util.merge(v, default)) == v.name then
      return rank
    end
  end
end

-- Returns tags for every tuning field, even those that the name leaves out: "wgmma-q128-kv128-s2-w8-tma-lazy-default".
-- The second result says whether this is the one tiling that serves batch-invariant problems, whose bits must not
-- depend on a choice by size.
function variant.tags(v)
  if not v.dtype then
    return "default", true
  end
  local words, rank = {}, default_rank(v)
  for i, field in ipairs(variant.TUNING_FIELDS) do
    words[i] = field == "family" and v.family.name or v[field] and (TAGS[field] or "") .. v[field]
  end
  words[#words + 1] = v.pass == "decode" and "decode" or nil
  words[#words + 1] = rank and "default" or nil
  return table.concat(words, "-"), rank == 1
end

function variant.is_tiled(tuning)
  return tuning.tile_q or tuning.tile_kv or tuning.warps or tuning.stages
end

local function missing_feature(family, v, target)
  for _, feature in ipairs(family.needs(v)) do
    if not util.contains(target.features, feature) then
      return feature
    end
  end
end

-- Returns why the family does not serve the problem on its target with any tiling, or nothing.
local function declines(family, v)
  local missing = missing_feature(family, v, v.target)
  if missing then
    return ("family '%s' needs %s for %s, which %s lacks"):format(family.name, missing, v.dtype.name, v.target.name)
  end
  return family.declines and family.declines(v)
end

local function check_variant(v)
  for _, target in ipairs { v.target, v.target.machine } do
    local missing = missing_feature(v.family, v, target)
    if missing then
      return ("this kernel uses %s, which %s lacks"):format(missing, target.name)
    end
  end
  return v.family.check(v)
end

local function helper_variant(base)
  local name, family = problem.name(base), { template = "helpers/" .. base.pass }
  return util.merge(base, { name = name, problem_name = name, family = family, advice = false })
end

-- Returns the default tilings that agree with the requested fields. If none does, it returns one empty tiling, which
-- the family completes.
local function defaults_for(base, tuning)
  local defaults = {}
  for _, default in ipairs(variant.is_tiled(tuning) and {} or base.family.default(base)) do
    defaults[#defaults + 1] = (tuning.dq or default.dq) == default.dq and default or nil
  end
  return defaults[1] and defaults or { {} }
end

-- Returns one family's variants for a problem, or nil and why the family cannot have the requested tuning fields.
local function variants_of(family, complete, asked)
  local base, tuning = util.merge(complete, { family = family, loader = asked.loader }), util.merge(asked)
  tuning.dq = base.pass == "backward" and tuning.dq or nil -- so that one block of a spec can hold both passes
  local variants = {}
  for i, default in ipairs(defaults_for(base, tuning)) do
    local v = util.merge({ softmax = "lazy" }, default, tuning, base)
    family.complete(v)
    local refusal = check_variant(v)
    if refusal and v.is_wide and not next(tuning) then -- the user chose no tile, so a refusal must not name one
      local message = "head size %d fits no tiling in the shared memory and registers of %s"
      return nil, message:format(v.head_dim, v.target.name)
    elseif refusal then
      return nil, refusal
    end
    v.name, v.problem_name = full_name(v), problem.name(v)
    variants[i] = v
  end
  return variants
end

-- Returns the variants of the named family, or else of the first proven family that serves the problem. With
-- `passes_on`, a family that cannot have the tuning fields leaves the problem to the next; if none can, the first one's
-- reason is returned.
local function choose_family(base, tuning, passes_on)
  local first_refusal
  for _, entry in ipairs(passes.by_name[base.pass].families) do
    local family = (tuning.family or not entry.is_unproven and entry.name) == entry.name and entry.load()
    family = family and (not family.covers or family.covers(base)) and family
    local declined = family and declines(family, base)
    if family and not tuning.family and (variant.is_tiled(tuning) or tuning.loader) and family.yields then
      declined = declined or family.yields(base)
    end
    if family and (tuning.family or not declined) then
      if declined then
        return nil, declined
      end
      local marked = util.merge(base, { is_unproven = entry.is_unproven or false })
      local variants, refusal = variants_of(family, marked, tuning)
      if variants or not passes_on then
        return variants, refusal
      end
      first_refusal = first_refusal or refusal
    end
  end
  return nil, first_refusal or ("family '%s' has no %s pass"):format(tuning.family, base.pass)
end

-- Returns the name of an unproven family that serves the problem too, or nothing.
local function rival_of(base)
  for _, entry in ipairs(passes.by_name[base.pass].families) do
    if entry.is_unproven and base.target[entry.target_field] and choose_family(base, { family = entry.name }) then
      return entry.name
    end
  end
end

-- Returns the variants for a problem, whose dtype is a name, and for the tuning fields that were asked for;
-- or nil, why there is none, and the problem's name.
function variant.resolve(given, tuning, passes_on)
  local base = problem.complete(given)
  if not base.dtype then
    return { helper_variant(base) }
  end
  local variants, refusal = nil, problem.check(base)
  if not refusal then
    variants, refusal = choose_family(base, tuning, passes_on)
  end
  local rival = variants and not variants[1].is_unproven and rival_of(base) or false
  for _, v in ipairs(variants or {}) do
    v.rival, v.advice = rival, rival and advice.to_tune(base, rival)
  end
  return variants, refusal, problem.name(base)
end

local function key_of(map, wanted)
  for key, value in util.sorted_pairs(map) do
    if value == wanted then
      return key
    end
  end
end

-- Returns the tuning fields that tags such as "warp-q128-kv64-w4-tma" spell, or nil if a word is not a tag.
function variant.read_tags(text)
  local tuning = {}
  for word in (text .. "-"):gmatch "([^-]*)%-" do
    local tag, digits = word:match "^(%l+)(%d+)$"
    local named = util.contains(passes.FAMILY_NAMES, word) and "family"
      or util.contains(variant.LOADERS, word) and "loader"
      or util.contains(variant.SOFTMAXES, word) and "softmax"
      or util.contains(variant.DQS, word) and "dq"
    if named then
      tuning[named] = word
    elseif problem.positive(digits) and key_of(TAGS, tag) then
      tuning[key_of(TAGS, tag)] = problem.positive(digits)
    elseif word ~= "default" and word ~= "decode" then
      return nil
    end
  end
  return tuning
end

-- Returns the variant that a name spells, or nil and why not. With a capability, it is compiled for that GPU.
-- `graph_text` is that of the variant's functions, if it has any.
function variant.from_name(name, capability, graph_text)
  local kind, target_name, tags = name:sub(1, 160):match "^([%w_-]+)%.(%w+)%.?([%w_-]*)$"
  local example = "fwd-bf16-d128-causal.sm90a.wgmma-q128-kv128-s2"
  local malformed = ("'%s' is not a variant's name, like %s, nor tags, like q128-kv64"):format(name, example)
  local given = kind and problem.read_name(kind)
  local tuning = given and (given.dtype and variant.read_tags(tags) or not given.dtype and {})
  if not tuning then
    return nil, malformed
  end
  if given.has_functions and not graph_text then
    return nil, ("%s has functions, which its name does not spell; generate it from their spec"):format(name)
  end
  local target, refusal = targets.find(target_name)
  if target and capability then
    target, refusal = targets.place(target, capability)
  end
  if not target then
    return nil, refusal
  end
  local variants
  variants, refusal = variant.resolve(util.merge(given, { target = target, graph_text = graph_text }), tuning)
  if not variants or variants[1].name ~= name then
    return nil, refusal or malformed
  end
  return variants[1]
end

return variant
