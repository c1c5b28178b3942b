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

function targets.for_capability(capability)
  for _, target in ipairs(targets.all) do
    if target.capability == capability then
      return target
    end
  end
  local message = "no target describes this GPU, of compute capability %d.%d; known: %s"
  return nil, message:format(capability // 10, capability % 10, table.concat(targets.names, ", "))
end

-- Returns the record, or nil and why there is none.
function targets.find(name)
  if name == "native" then
    return targets.for_capability(host.native_capability())
  end
  for _, target in ipairs(targets.all) do
    if target.name == name then
      return target
    end
  end
  return nil, util.unknown("target", name, targets.names)
end

return targets
