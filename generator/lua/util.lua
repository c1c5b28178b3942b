-- Table and string helpers. Nothing here depends on the order of `next`, so output is reproducible.
local util = {}

function util.sorted_keys(map)
  local keys = {}
  for key in next, map do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    if type(a) ~= type(b) then
      return type(a) < type(b)
    end
    return a < b
  end)
  return keys
end

function util.sorted_pairs(map)
  local keys, i = util.sorted_keys(map), 0
  return function()
    i = i + 1
    return keys[i], map[keys[i]]
  end
end

-- A new table with the fields of all arguments; later ones win.
function util.merge(...)
  local merged = {}
  for _, map in ipairs { ... } do
    for key, value in next, map do
      merged[key] = value
    end
  end
  return merged
end

function util.contains(list, wanted)
  for _, item in ipairs(list) do
    if item == wanted then
      return true
    end
  end
  return false
end

local function edit_distance(a, b)
  local above = {}
  for j = 0, #b do
    above[j] = j
  end
  for i = 1, #a do
    local row = { [0] = i }
    for j = 1, #b do
      row[j] = math.min(above[j] + 1, row[j - 1] + 1, above[j - 1] + (a:byte(i) == b:byte(j) and 0 or 1))
    end
    above = row
  end
  return above[#b]
end

-- "unknown dtype 'bf61'; did you mean 'bf16'?", or the whole list when nothing is near.
function util.unknown(what, name, known)
  name = tostring(name):sub(1, 60)
  local nearest, least = nil, math.max(2, #name // 3) + 1
  for _, candidate in ipairs(known) do
    local unfinished = #name > 1 and candidate:sub(1, #name) == name
    local distance = unfinished and 0 or edit_distance(name:lower(), candidate)
    if distance < least then
      nearest, least = candidate, distance
    end
  end
  local hint = nearest and ("did you mean '%s'? Known: "):format(nearest) or "known: "
  return ("unknown %s '%s'; %s%s"):format(what, name, hint, table.concat(known, ", "))
end

return util
