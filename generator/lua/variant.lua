-- A variant is one kernel: problem fields (target, pass, dtype, out_dtype, head_dim, v_head_dim, mask and the
-- features), a family, and tuning fields (tile_q, tile_kv, stages, warps, loader, softmax). Its name holds all of them.
local dtypes = require "specs/dtypes"
local families = require "templates/families"
local targets = require "generator/lua/targets"
local util = require "generator/lua/util"

local variant = {
  FAMILIES = {},
  FEATURES = { "packed", "soft_cap", "alibi", "sinks", "dropout" },
  LOADERS = { "registers", "cp_async", "tma" },
  SOFTMAXES = { "lazy", "classic" },
  TUNING_FIELDS = { "family", "tile_q", "tile_kv", "stages", "warps", "loader", "softmax" },
}
for _, family in ipairs(families) do
  variant.FAMILIES[#variant.FAMILIES + 1] = not util.contains(variant.FAMILIES, family.name) and family.name or nil
end

local PASS_TAGS = { forward = "fwd", backward = "bwd" }
local TAGS = { tile_q = "q", tile_kv = "kv", stages = "s", warps = "w" }
local MASKS = { "none", "causal", "window" }

local function problem_name(v)
  local dims = v.v_head_dim == v.head_dim and ("d%d"):format(v.head_dim) or ("d%dv%d"):format(v.head_dim, v.v_head_dim)
  local target = v.target.name:gsub("_", "")
  local parts = { PASS_TAGS[v.pass] or v.pass, v.dtype.name, dims, v.mask }
  for _, feature in ipairs(variant.FEATURES) do
    parts[#parts + 1] = v[feature] and feature or nil
  end
  parts[#parts + 1] = v.out_dtype ~= v.dtype.name and v.out_dtype or nil
  return table.concat(parts, "-") .. "." .. target
end

local function full_name(v)
  local parts = { v.family.name }
  for _, field in ipairs(v.family.tags) do
    parts[#parts + 1] = TAGS[field] .. v[field]
  end
  parts[#parts + 1] = v.loader ~= v.usual_loader and v.loader or nil
  parts[#parts + 1] = v.softmax == "classic" and v.softmax or nil
  return problem_name(v) .. "." .. table.concat(parts, "-")
end

local function is_default(v)
  if v.softmax ~= "lazy" or v.loader ~= v.usual_loader then
    return false
  end
  for _, default in ipairs(v.family.default(v)) do
    if full_name(util.merge(v, default)) == v.name then
      return true
    end
  end
end

-- Every tuning field, also those that the name leaves out: "wgmma-q128-kv128-s2-w8-tma-lazy-default".
function variant.tags(v)
  local words = {}
  for i, field in ipairs(variant.TUNING_FIELDS) do
    words[i] = field == "family" and v.family.name or (TAGS[field] or "") .. v[field]
  end
  words[#words + 1] = is_default(v) and "default" or nil
  return table.concat(words, "-")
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

local function check_problem(v)
  if not PASS_TAGS[v.pass] then
    return ("pass '%s' is not supported yet"):format(v.pass)
  elseif not dtypes[v.dtype.name] then
    return ("dtype '%s' is not supported yet"):format(v.dtype.name)
  elseif v.out_dtype ~= v.dtype.name and v.out_dtype ~= "fp32" then
    return ("out_dtype is %s; it must be %s or fp32"):format(v.out_dtype, v.dtype.name)
  elseif not util.contains(MASKS, v.mask) then
    return ("mask '%s' is not supported yet"):format(v.mask)
  end
  for _, field in ipairs { "head_dim", "v_head_dim" } do
    if v[field] % 8 ~= 0 or v[field] > 256 then
      return ("%s is %d; it must be a multiple of 8, at most 256"):format(field, v[field])
    end
  end
end

-- Sets the family, or returns why there is none. The last needs nothing, so only a named one can be refused.
local function choose_family(v, wanted)
  for _, family in ipairs(families) do
    local missing = missing_feature(family, v, v.target)
    if family.pass == v.pass and (wanted == family.name or not wanted and not missing) then
      v.family = family
      local message = "family '%s' needs %s for %s, which %s lacks"
      return missing and message:format(wanted, missing, v.dtype.name, v.target.name)
    end
  end
  return ("there is no family '%s'"):format(wanted)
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

-- Returns the variants for a problem, whose dtype is a name, and for the tuning fields that were asked for;
-- or nil, why there is none, and the problem's name.
function variant.resolve(problem, tuning)
  local base = util.merge(problem, { dtype = dtypes[problem.dtype] or { name = problem.dtype } })
  base.v_head_dim, base.out_dtype = base.v_head_dim or base.head_dim, base.out_dtype or problem.dtype
  for _, feature in ipairs(variant.FEATURES) do
    base[feature] = base[feature] or false
  end
  local refusal = check_problem(base) or choose_family(base, tuning.family)
  if refusal then
    return nil, refusal, problem_name(base)
  end
  base.loader = tuning.loader
  local variants = {}
  for i, default in ipairs(variant.is_tiled(tuning) and { {} } or base.family.default(base)) do
    local v = util.merge({ softmax = "lazy" }, default, tuning, base)
    v.family.complete(v)
    refusal = check_variant(v)
    if refusal then
      return nil, refusal, problem_name(base)
    end
    v.name, v.problem_name = full_name(v), problem_name(v)
    variants[i] = v
  end
  return variants
end

local function positive(digits)
  local number = digits and #digits < 10 and tonumber(digits)
  return number and util.count("", number, 65536) or nil
end

local function key_of(map, wanted)
  for key, value in util.sorted_pairs(map) do
    if value == wanted then
      return key
    end
  end
end

-- The tuning fields of tags such as "warp-q128-kv64-w4-tma", or nil if one is no tag.
function variant.read_tags(text)
  local tuning = {}
  for word in (text .. "-"):gmatch "([^-]*)%-" do
    local tag, digits = word:match "^(%l+)(%d+)$"
    local field = positive(digits) and key_of(TAGS, tag)
      or util.contains(variant.FAMILIES, word) and "family"
      or util.contains(variant.LOADERS, word) and "loader"
      or util.contains(variant.SOFTMAXES, word) and "softmax"
    if field then
      tuning[field] = positive(digits) or word
    elseif word ~= "default" then
      return nil
    end
  end
  return tuning
end

-- Returns the variant that a name spells, or nil and why not. With a capability, it is compiled for that GPU.
function variant.from_name(name, capability)
  local tag, dtype, dim, v_dim, mask, extras, target_name, tags =
    name:sub(1, 160):match "^(%l+)%-(%w+)%-d(%d+)v?(%d*)%-(%l+)([%w_-]*)%.(%w+)%.([%w_-]+)$"
  local example = "fwd-bf16-d128-causal.sm90a.wgmma-q128-kv128-s2"
  local malformed = ("'%s' is not a variant's name, like %s, nor tags, like q128-kv64"):format(name, example)
  local tuning = positive(dim) and variant.read_tags(tags)
  if not tuning then
    return nil, malformed
  end
  local target, refusal = targets.find(target_name)
  if target and capability then
    target, refusal = targets.place(target, capability)
  end
  if not target then
    return nil, refusal
  end
  local problem = { pass = key_of(PASS_TAGS, tag) or tag, dtype = dtype, mask = mask, target = target }
  problem.head_dim, problem.v_head_dim = positive(dim), positive(v_dim)
  for _, feature in ipairs(variant.FEATURES) do
    problem[feature] = extras:find(feature, 1, true) ~= nil
  end
  problem.out_dtype = extras:match "fp32$"
  local variants
  variants, refusal = variant.resolve(problem, tuning)
  if not variants or variants[1].name ~= name then
    return nil, refusal or malformed
  end
  return variants[1]
end

return variant
