-- The launches of a backward that sums each gradient in the CTA that owns its rows. That needs no atomics and little
-- workspace, and is deterministic; the price is that each sweep makes S and dP again.
local util = require "generator/lua/util"

local DQ = { name = "dq", type = "QuerySweep", of_keys = false, gives_qk = true, gives_v = false }
local DK_DV = { name = "dk_dv", type = "KeySweep", of_keys = true, gives_qk = true, gives_v = true }
local DK = { name = "dk", type = "KeySweep", of_keys = true, gives_qk = true, gives_v = false }
local DV = { name = "dv", type = "ValueSweep", of_keys = true, gives_qk = false, gives_v = true }

-- `block` is the rows that it walks at a time: tile.q for a sweep of keys, and tile.kv for one of queries.
-- `channels` are those of its sums, and `depth` those of all its products.
local function measure(sweep, v)
  local channels = (sweep.gives_qk and v.head_dim or 0) + (sweep.gives_v and v.v_head_dim or 0)
  local depth = channels + v.head_dim + (sweep.gives_qk and v.v_head_dim or 0)
  return util.merge(sweep, { block = sweep.of_keys and v.tile_q or v.tile_kv, channels = channels, depth = depth })
end

-- dK and dV share a sweep if fits(sweep) says that the registers hold both.
return function(v, fits)
  if fits(measure(DK_DV, v)) then
    return { measure(DK_DV, v), measure(DQ, v) }
  end
  return { measure(DK, v), measure(DV, v), measure(DQ, v) }
end
