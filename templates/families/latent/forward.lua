-- This file builds the schedule for latent attention of a family that uses the warp schedule, from its forward's atom.
-- A warp takes the fewest rows that the atom allows, and one slice of V.
local costs = require "templates/families/warp/costs"
local division = require "templates/work/division"
local tile_bytes = require "templates/core/tile_bytes"
local util = require "generator/lua/util"

local function slices(v)
  return v.v_head_dim // v.slice_dim
end

local function shared_bytes(v)
  return tile_bytes(v.tile_q + 2 * v.tile_kv, v.head_dim)
end

return function(forward)
  local family = { template = "families/latent/forward", tags = forward.tags, needs = forward.needs }

  local function warp_rows(v)
    return forward.atom(v).warp_rows[1]
  end

  local function warps_for(v, tile_q)
    return tile_q // warp_rows(v) * slices(v)
  end

  function family.covers(v)
    return v.shares_keys
  end

  function family.needs_decode()
    return false
  end

  function family.check(v)
    local step = forward.atom(v).kv_step
    if v.stages ~= 1 then
      return ("stages is %d; the %s family has 1"):format(v.stages, family.name)
    elseif v.loader == "tma" then
      return "loader 'tma' does not suit latent attention in this family"
    elseif v.tile_q % warp_rows(v) ~= 0 or not util.contains({ 1, 2, 4, 8 }, warps_for(v, v.tile_q)) then
      return ("tile.q is %d; it must be %d times a power of 2, for 8 warps at most"):format(v.tile_q, warp_rows(v))
    elseif v.warps ~= warps_for(v, v.tile_q) then
      return ("warps is %d; this latent tile has %d"):format(v.warps, warps_for(v, v.tile_q))
    elseif v.tile_kv % step ~= 0 or v.tile_kv > 64 then
      return ("tile.kv is %d; it must be a multiple of %d, at most 64"):format(v.tile_kv, step)
    elseif shared_bytes(v) > v.target.shared_bytes then
      local message = "tile %dx%d needs %d bytes of shared memory; %s has %d"
      return message:format(v.tile_q, v.tile_kv, shared_bytes(v), v.target.name, v.target.shared_bytes)
    end
  end

  -- Returns the tilings that fit, the largest first.
  function family.candidates(v)
    local tilings = {}
    for _, warps in ipairs { 8, 4, 2, 1 } do
      for tile_kv = 32, 16, -16 do
        local tiling = { tile_q = warps // slices(v) * warp_rows(v), tile_kv = tile_kv, warps = warps, stages = 1 }
        local fits = not family.check(util.merge(v, tiling, { loader = forward.loader_of(v) }))
        tilings[#tilings + 1] = fits and tiling or nil
      end
    end
    return tilings
  end

  -- Returns the largest tiling, and the smallest, which suits a decode with few heads.
  function family.default(v)
    local tilings = family.candidates(v)
    local smallest = { tile_q = warp_rows(v), tile_kv = forward.atom(v).kv_step, warps = slices(v), stages = 1 }
    return tilings[2] and { tilings[1], smallest } or { smallest }
  end

  function family.complete(v)
    local default = family.default(v)[1]
    v.tile_q = v.tile_q or v.warps and v.warps // slices(v) * warp_rows(v) or default.tile_q
    v.tile_kv, v.stages = v.tile_kv or default.tile_kv, v.stages or 1
    v.warps = v.warps or warps_for(v, v.tile_q)
    v.usual_loader = forward.default_loader(v)
    v.loader = v.loader or v.usual_loader
  end

  function family.derive(v)
    local atom, threads = forward.atom(v), 32 * v.warps
    return util.merge(division.derive(v, v.v_head_dim), {
      atom = { header = atom.header, type = atom.type "WARP_ROWS, TILE_KV, HEAD_DIM, SLICE_DIM" },
      element = atom.element,
      warp_dim = v.slice_dim,
      slice_dim = v.v_head_dim, -- one launch computes all of O
      headroom_log2 = v.half.precision_bits,
      threads = threads,
      shared_bytes = shared_bytes(v),
      resident_ctas = math.max(1, math.min(v.target.sm_shared_bytes // (shared_bytes(v) + 1024), 256 // threads)),
      block_cycles = forward.block_cycles(v, warp_rows(v), v.tile_kv, v.head_dim + v.slice_dim),
      costs = costs.forward,
      notice = atom.notice,
    })
  end

  return family
end
