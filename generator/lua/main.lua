-- What C calls. A request for sources returns a table of files by path and a list of notices, or nil and why
-- nothing can be generated. A raised error means bad input.
local emit = require "generator/lua/emit"
local targets = require "generator/lua/targets"
local variant = require "generator/lua/variant"

local main = {}

local function sources(variants, notices)
  local files = {}
  for _, v in ipairs(variants) do
    emit(v, files)
  end
  return files, notices or {}
end

local function find_target(name)
  local target, refusal = targets.find(name)
  return target or error(refusal, 0)
end

function main.from_spec(text, file, target)
  local variants, skipped = require("generator/lua/spec").expand(text, file, target and find_target(target) and target)
  if #variants == 0 then
    return nil, "no variant is left:\n" .. table.concat(skipped, "\n", 1, math.min(#skipped, 12))
  end
  return sources(variants, skipped)
end

-- The default variants for the runtime's key.
function main.from_problem(facts)
  local target, refusal = targets.for_capability(facts["device.capability"])
  if not target then
    return nil, refusal
  end
  local problem = { target = target }
  for _, field in ipairs { "pass", "dtype", "head_dim", "v_head_dim", "mask" } do
    problem[field] = facts[field]
  end
  local variants
  variants, refusal = variant.resolve(problem, {})
  if not variants then
    return nil, refusal
  end
  return sources(variants)
end

-- Under FLASHKILN_TARGET, that target's variants are compiled for the attached GPU.
function main.from_name(name)
  local v, refusal = variant.from_name(name, function(target)
    return target.name == host.forced_target and find_target "native" or target
  end)
  return sources { v or error(refusal, 0) }
end

-- Every record, or the named one, with its features as text.
function main.targets(name)
  local records = name and { find_target(name) } or targets.all
  for _, target in ipairs(records) do
    target.feature_list = table.concat(target.features, " ")
  end
  return records
end

return main
