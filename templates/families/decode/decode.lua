-- This file builds the decode pass of a family that uses the warp schedule, from its forward's atom. A tile of tile.q
-- rows takes a "team" of warps: one for every 16 rows (8 in the fma family) and for each slice of V. `warps` is a
-- multiple of the team's size.
local costs = require("templates/families/warp/costs").decode
local tile_bytes = require "templates/core/tile_bytes"
local util = require "generator/lua/util"

local function slices(v)
  return v.v_head_dim // v.slice_dim
end

-- Returns the size of one key's K and V in 16-bit words. Block scales take as many registers as their codes, so a
-- block-scaled format counts as 16-bit.
local function row_words(v)
  local function words(channels, format)
    return format.is_narrow and not format.block and channels // 2 or channels
  end
  return words(v.head_dim, v.k_format) + words(v.v_head_dim, v.v_format)
end

-- Returns whether a narrow tensor's codes wait in shared memory before they are unpacked.
local function is_staged(v, format)
  return v.loader == "cp_async" and format.is_narrow and not format.block or false
end

-- Returns the most keys in a block of a team of `team` warps. Block-scaled codes wait in registers beside their
-- scales, and without cp.async other narrow codes wait there too.
local function most_keys(v, team, loader)
  if v.is_block_scaled then
    return team == 1 and 16 or 32
  end
  return v.is_narrow and loader == "registers" and 32 or 64
end

local function partial_bytes(v)
  return 4 * v.tile_q * (v.v_head_dim + 6)
end

return function(forward)
  local family = {
    template = "families/decode/decode",
    tags = forward.tags,
    needs = forward.needs,
  }

  local function warp_rows(v)
    return forward.atom(v).warp_rows[1]
  end

  local function team_warps(v, tile_q)
    return tile_q // warp_rows(v) * slices(v)
  end

  -- Returns the size of a team's staging buffer for one tensor, which is a Stage of stager.cuh. `lanes` is
  -- how many lanes copy one key, and must agree with CodeShare in narrow/unpacker.cuh.
  local function stage_bytes(v, channels)
    local lanes = channels <= 64 and 4 or 8
    local rows = util.rounder(32 // lanes * team_warps(v, v.tile_q))(v.tile_kv)
    return rows * util.rounder(16 * lanes)(channels)
  end

  local function shared_bytes(v)
    local buffers = tile_bytes(v.tile_q + v.tile_kv, v.head_dim) + slices(v) * tile_bytes(v.tile_kv, v.slice_dim)
    buffers = buffers + (is_staged(v, v.k_format) and stage_bytes(v, v.head_dim) or 0)
    buffers = buffers + (is_staged(v, v.v_format) and stage_bytes(v, v.v_head_dim) or 0)
    return v.warps // team_warps(v, v.tile_q) * util.rounder(128)(math.max(buffers, partial_bytes(v))) + 128
  end

  local function resident_ctas(v)
    return math.max(1, math.min(v.target.sm_shared_bytes // (shared_bytes(v) + 1024), 8 // v.warps))
  end

  local function fragment_registers(v)
    return forward.atom(v).registers(util.merge(v, { tile_q = warp_rows(v), warps = 1 }))
  end

  function family.check(v)
    local step, team = forward.atom(v).kv_step, team_warps(v, v.tile_q)
    if v.stages ~= 1 then
      return ("stages is %d; decode has 1"):format(v.stages)
    elseif v.loader == "tma" then
      return "loader 'tma' does not suit decode"
    elseif v.tile_q % warp_rows(v) ~= 0 or not util.contains({ 1, 2, 4, 8 }, team) then
      return ("tile.q is %d; it must be %d times a power of 2, for 8 warps at most"):format(v.tile_q, warp_rows(v))
    elseif v.warps % team ~= 0 or v.warps > 8 then
      return ("warps is %d; it must be a multiple of %d, at most 8"):format(v.warps, team)
    elseif v.tile_kv % step ~= 0 or v.tile_kv > 128 then
      return ("tile.kv is %d; it must be a multiple of %d, at most 128"):format(v.tile_kv, step)
    end
    local tile = ("tile %dx%d"):format(v.tile_q, v.tile_kv)
    if shared_bytes(v) > v.target.shared_bytes then
      local message = "%s with %d warps needs %d bytes of shared memory; %s has %d"
      return message:format(tile, v.warps, shared_bytes(v), v.target.name, v.target.shared_bytes)
    elseif fragment_registers(v) > 200 then
      return ("%s needs %d registers a thread for its fragments; the limit is 200"):format(tile, fragment_registers(v))
    end
  end

  -- Returns the sizes of a CTA in warps, in order of preference. Teams of one warp go eight to a CTA, since one large
  -- CTA on an SM leaves fewer partial results to merge than several small ones. Narrow dtypes prefer two CTAs of four:
  -- their blocks end so soon that the CTAs must fill each other's gaps.
  local function cta_sizes(v, team)
    if team == 1 then
      return v.is_narrow and { 4, 7, 6, 5, 3, 2, 1 } or { 8, 7, 6, 5, 4, 3, 2, 1 }
    end
    return team == 2 and { 4, 2 } or { team }
  end

  -- Returns the first tiling with `tile_q` rows that fits, and whether any does. A warp's share of a block is about 8
  -- KiB. A team of one warp that unpacks its blocks is bound by latency, so it takes the first tiling that keeps the
  -- most warps on an SM.
  local function tiling_for(v, tile_q, given_kv)
    local team, width, step = team_warps(v, tile_q), row_words(v), forward.atom(v).kv_step
    local unpacks_alone = team == 1 and v.is_narrow
    local keys = math.min(most_keys(v, team, forward.loader_of(v)), 4096 * math.min(team, 4) // width)
    local longest = math.max(step, keys // step * step)
    local best, most_warps, choice = nil, 0, nil
    for _, warps in ipairs(cta_sizes(v, team)) do
      for tile_kv = given_kv or longest, given_kv or 16, -16 do
        choice = { tile_q = tile_q, tile_kv = tile_kv, warps = warps, stages = 1 }
        local tried = util.merge(v, choice, { loader = forward.loader_of(v) })
        if not family.check(tried) and resident_ctas(tried) * warps > most_warps then
          best, most_warps = choice, resident_ctas(tried) * warps
        end
        if best and (not unpacks_alone or most_warps == 8) then
          return best, true
        end
      end
    end
    return best or choice, best ~= nil
  end

  -- Returns the default tilings: a short tile for a single query and, if it fits, a taller one for a few queries. With
  -- a cache there is also a small CTA for many short sequences: several on an SM hide each other's start and end.
  function family.default(v)
    local short = tiling_for(v, warp_rows(v))
    local tall, fits = tiling_for(v, 4 * warp_rows(v))
    -- An MMA may take more keys than one warp has registers to fetch, as Volta's does with block scales. The short tile
    -- would then spill, so the tall one serves alone.
    if fits and short.tile_kv > most_keys(v, team_warps(v, short.tile_q), forward.loader_of(v)) then
      return { tall }
    end
    local defaults = { short, fits and tall or nil }
    local small_warps = short.warps == 8 and 2 or v.is_narrow and short.warps > 4 and short.warps // 2
    defaults[#defaults + 1] = v.cached and small_warps and util.merge(short, { warps = small_warps }) or nil
    return defaults
  end

  function family.candidates(v)
    local tilings = {}
    for _, bands in ipairs { 1, 2, 4 } do
      for _, warps in ipairs { 1, 2, 4, 8 } do
        for _, tile_kv in ipairs { 16, 32, 48, 64, 128 } do
          tilings[#tilings + 1] = { tile_q = bands * warp_rows(v), tile_kv = tile_kv, warps = warps }
        end
      end
    end
    return tilings
  end

  function family.complete(v)
    v.usual_loader = forward.default_loader(v)
    v.loader = v.loader or v.usual_loader
    v.tile_q = v.tile_q or warp_rows(v)
    for field, value in util.sorted_pairs((tiling_for(v, math.max(v.tile_q, warp_rows(v)), v.tile_kv))) do
      v[field] = v[field] or value
    end
  end

  function family.derive(v)
    local atom, threads = forward.atom(v), 32 * v.warps
    local block_bytes = 2 * v.tile_kv * row_words(v)
    return {
      atom = { header = atom.header, type = atom.type "WARP_ROWS, TILE_KV, HEAD_DIM, SLICE_DIM" },
      element = atom.element,
      headroom_log2 = v.half.precision_bits,
      threads = threads,
      fp16_values = is_staged(v, v.v_format)
        and v.v_format.name == "e4m3"
        and v.half.name == "bf16"
        and forward.has_narrow_products
        and util.contains(v.target.features, "fp8")
        or false,
      staged = { k = is_staged(v, v.k_format), v = is_staged(v, v.v_format) },
      warp_rows = warp_rows(v),
      round = v.warps // team_warps(v, v.tile_q) * v.tile_kv,
      shared_bytes = shared_bytes(v),
      partial_bytes = partial_bytes(v),
      resident_ctas = resident_ctas(v),
      block_cycles = block_bytes // costs.bytes_per_cycle + block_bytes * v.tile_q // atom.flops_per_cycle,
      costs = costs,
      notice = atom.notice,
      packs_heads = true,
    }
  end

  return family
end
