-- The records in specs/targets/.
local util = require "generator/lua/util"

local targets = { all = {}, names = {} }

for _, path in ipairs(host.list("specs/targets/")) do
  targets.all[#targets.all + 1] = require(path:match "^(.*)%.lua$")
end
table.sort(targets.all, function(a, b)
  return a.capability < b.capability or a.capability == b.capability and a.name < b.name
end)
for i, target in ipairs(targets.all) do
  targets.names[i] = target.name
end

local function named(name)
  for _, target in ipairs(targets.all) do
    if target.name == name then
      return target
    end
  end
  return nil, util.unknown("target", name, targets.names)
end

-- The GPU's own record, or else the latest portable one that it can run.
local function machine_of(capability)
  local portable
  for _, target in ipairs(targets.all) do
    if target.portable and target.capability <= capability then
      portable = target
    elseif target.capability == capability then
      return target
    end
  end
  local message = "no target describes this GPU, of compute capability %d.%d; known: %s"
  return portable, message:format(capability // 10, capability % 10, table.concat(targets.names, ", "))
end

-- The target for a GPU, or nil and why there is none. Under FLASHKILN_TARGET that is the named one, with the
-- GPU's own record as the `machine` to compile for.
function targets.for_capability(capability)
  local machine, refusal = machine_of(capability)
  if not machine or not host.forced_target then
    return machine, not machine and refusal or nil
  end
  local forced, unknown = named(host.forced_target)
  return util.merge(forced or error("FLASHKILN_TARGET: " .. unknown, 0), { machine = machine })
end

-- Returns the record, or nil and why there is none.
function targets.find(name)
  if name == "native" then
    return targets.for_capability(host.native_capability())
  end
  return named(name)
end

return targets
