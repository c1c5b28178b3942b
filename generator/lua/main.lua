-- These are the entry points that the C generator calls. A request for sources returns a table of files by path and a
-- list of notices, or nil and why nothing can be generated. A raised error means bad input.
local VariantSet = require "generator/lua/variant_set"
local emit = require "generator/lua/emit"
local features = require "templates/features"
local formats = require "generator/lua/formats"
local targets = require "generator/lua/targets"
local variant = require "generator/lua/variant"

local main = {}

local FIELDS = { "pass", "dtype", "out_dtype", "head_dim", "v_head_dim", "mask", table.unpack(formats.OPTIONS) }

local function sources(set, notices)
  local files = {}
  for _, v in ipairs(set.variants) do
    emit(v, files)
  end
  return files, notices or {}
end

function main.from_spec(request, text, file)
  local set, target = VariantSet.new(request), request.target and targets.choose(request.target)
  local skipped = require("generator/lua/spec").expand(text, file, target, set)
  if #set.variants == 0 then
    return nil, "no variant is left:\n" .. table.concat(skipped, "\n", 1, math.min(#skipped, 12))
  end
  return sources(set, skipped)
end

-- Adds the variants for one problem, and returns a reason if there are none. `facts.variant` is a variant's name, tags
-- or nothing. A name is obeyed unless the request is a search or is for another target. In a file of recorded problems
-- the name ends its row, so a crash may have cut the name short and left the problem whole.
local function add_facts(set, facts, target, notices)
  local capability = facts["device.capability"] ~= 0 and facts["device.capability"] or nil
  local asked = {}
  if facts.functions ~= 0 and not facts.graph then
    local refusal = ("the functions %d are not known here; give the spec or the bundle"):format(facts.functions)
    notices[#notices + 1] = facts.is_recorded and refusal or nil
    return not facts.is_recorded and refusal or nil
  end
  if facts.variant and not set.searches then
    asked = variant.read_tags(facts.variant)
  end
  if not asked then
    local v, refusal = variant.from_name(facts.variant, capability, facts.graph)
    if not v and facts.is_recorded then
      notices[#notices + 1] = ("%s; its problem gets the default variants"):format(refusal)
    elseif not v then
      error(refusal, 0)
    elseif not target or v.target.name == target.name then
      return set:add { v }
    end
  end
  local given, refusal = { target = target, graph_text = facts.graph }, nil
  if not target then
    given.target, refusal = targets.for_capability(capability or host.native_capability())
  end
  for _, field in ipairs(FIELDS) do
    given[field] = facts[field]
  end
  for _, feature in ipairs(features.SWITCHES) do
    given[feature] = facts[feature] ~= 0
  end
  return refusal or (set:add_kind(given, asked or {}))
end

function main.from_facts(request, problems)
  local set, target = VariantSet.new(request), request.target and targets.choose(request.target)
  local notices = {}
  for _, facts in ipairs(problems) do
    local refusal = add_facts(set, facts, target, notices)
    if refusal then
      return nil, refusal
    end
  end
  if #set.variants == 0 and notices[1] then
    return nil, notices[1]
  end
  return sources(set, notices)
end

-- Returns every target record, or the named one, each with its instructions as text in `feature_list`. For a target
-- that is placed on another target's GPU, it returns that GPU's record.
function main.targets(name)
  local chosen = name and targets.choose(name)
  local records = chosen and { chosen.machine or chosen } or targets.all
  for _, target in ipairs(records) do
    target.feature_list = table.concat(target.features, " ")
  end
  return records
end

function main.standalone(name, files, rows)
  return require "generator/standalone/folder"(name, files, rows)
end

function main.draft(device)
  return require "generator/lua/draft"(device)
end

return main
