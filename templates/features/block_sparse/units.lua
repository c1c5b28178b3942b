-- A block-sparse variant lists "units" of 64 or 128 queries by 64 or 128 keys, each of which holds whole tiles and
-- blocks. It serves the layouts whose blocks are made of whole units, so only the least unit serves all.
local units = { LEAST = 64 }

-- Returns whether tiles or blocks of these sizes leave the variant able to serve every layout.
function units.are_least(v, ...)
  return not v.walks_lists or math.max(...) <= units.LEAST
end

-- Returns the queries and the keys of a unit, from the values that the templates take.
function units.of(values)
  local q, kv = values.tile_q, values.tile_kv
  if values.sweeps then
    q, kv = 0, 0
    for _, sweep in ipairs(values.sweeps) do
      q = math.max(q, sweep.of_keys and sweep.block or sweep.tile)
      kv = math.max(kv, sweep.of_keys and sweep.tile or sweep.block)
    end
  end
  return { q = math.max(q, units.LEAST), kv = math.max(kv, units.LEAST) }
end

return units
