-- The wgmma backward: which tilings are possible, what follows from one, and which to take or to try.
-- A CTA owns 16 rows for each warp, and walks tile.q queries or tile.kv keys at a time.
local cells = require "templates/cells"
local feature_registers = require "templates/feature_registers"
local list_sweeps = require "templates/sweeps"
local shape = require "templates/wgmma/shape"
local tile_bytes = require "templates/tile_bytes"
local util = require "generator/lua/util"

local family = {
  name = "wgmma",
  template = "wgmma/backward",
  tags = { "tile_q", "tile_kv", "stages", "warps" },
  needs = shape.needs,
}

local BOOKKEEPING_REGISTERS = 24

local function register_limit(v)
  return shape.registers(v, v.warps // 4).consumer or 255
end

-- The sums, S and dP, and P for dV; dS takes the place of dP.
local function registers(sweep)
  local quarters = 2 + (sweep.gives_qk and 2 or 0) + (sweep.gives_v and 1 or 0)
  return sweep.channels // 2 + sweep.block * quarters // 4 + BOOKKEEPING_REGISTERS
end

local function sweeps_of(v)
  return list_sweeps(v, function(sweep)
    return registers(sweep) <= register_limit(v)
  end)
end

local function shared_bytes(v, block, stages, own_stages)
  local function both(rows)
    return tile_bytes(rows, v.head_dim) + tile_bytes(rows, v.v_head_dim)
  end
  return own_stages * both(16 * v.warps) + stages * (both(block) + 8 * block) + shape.barrier_bytes(v)
end

-- `stages` is the least. What a sweep leaves of the shared memory goes to a third stage, and then to its own rows.
local function set_buffers(v, sweep)
  for _, choice in ipairs { { math.max(v.stages, 3), 2 }, { math.max(v.stages, 3), 1 }, { v.stages, 1 } } do
    sweep.stages, sweep.own_stages = choice[1], choice[2]
    sweep.shared_bytes = shared_bytes(v, sweep.block, sweep.stages, sweep.own_stages)
    if sweep.shared_bytes <= v.target.shared_bytes then
      return
    end
  end
end

function family.check(v)
  if v.loader ~= "tma" then
    return ("loader is '%s'; the wgmma family has only 'tma'"):format(v.loader)
  elseif not util.contains({ 4, 8, 12 }, v.warps) then
    return ("warps is %d; it must be 4, 8 or 12"):format(v.warps)
  elseif v.tile_q % 16 ~= 0 or v.tile_kv % 16 ~= 0 or math.max(v.tile_q, v.tile_kv) > 256 then
    return ("tile is %dx%d; each side must be a multiple of 16, at most 256"):format(v.tile_q, v.tile_kv)
  elseif v.stages > 8 then
    return ("stages is %d; it must be at most 8"):format(v.stages)
  end
  local tile = ("tile %dx%d"):format(v.tile_q, v.tile_kv)
  local least_bytes = shared_bytes(v, math.max(v.tile_q, v.tile_kv), v.stages, 1)
  if least_bytes > v.target.shared_bytes then
    local message = "%s with %d stages needs %d bytes of shared memory; %s has %d"
    return message:format(tile, v.stages, least_bytes, v.target.name, v.target.shared_bytes)
  end
  for _, sweep in ipairs(sweeps_of(v)) do
    if registers(sweep) > register_limit(v) then
      local message = "%s needs %d registers a thread; %d warps can have %d each"
      return message:format(tile, registers(sweep), v.warps, register_limit(v))
    end
  end
  return cells.check(v, v.tile_q, v.tile_kv, 16 * v.warps)
end

-- The widest blocks that fit; the features take registers of their own.
function family.default(v)
  local widest, is_lean = math.max(v.head_dim, v.v_head_dim), feature_registers(v) < 10
  local tile_q = feature_registers(v) < 30 and 48 or 32
  local tile_kv = tile_q
  if widest <= 64 then
    tile_q, tile_kv = is_lean and 96 or 64, is_lean and 128 or 96
  elseif widest <= 128 then
    tile_q, tile_kv = is_lean and 64 or 48, is_lean and 128 or 64
  elseif widest <= 192 then
    tile_q, tile_kv = 64, 64
  end
  if feature_registers(v) >= 30 and v.bias then -- each score's bias and its address are held too
    tile_q, tile_kv = widest <= 64 and 32 or 16, widest <= 128 and 48 or 16
  end
  return { { tile_q = cells.fit(v, tile_q), tile_kv = cells.fit(v, tile_kv), stages = 2, warps = 8 } }
end

-- The sweeps are timed together, so each side varies while the other stays at its default, and both at once.
function family.candidates(v)
  local default, tilings = family.default(v)[1], {}
  for warps = 4, 12, 4 do
    for size = 32, 160, 16 do
      for _, side in ipairs { "tile_q", "tile_kv" } do
        tilings[#tilings + 1] = util.merge(default, { warps = warps, [side] = size })
      end
      tilings[#tilings + 1] = util.merge(default, { warps = warps, tile_q = size, tile_kv = size })
    end
  end
  return tilings
end

function family.complete(v)
  for field, value in util.sorted_pairs(family.default(v)[1]) do
    v[field] = v[field] or value
  end
  v.loader, v.usual_loader = v.loader or "tma", "tma"
end

function family.derive(v)
  local consumers, sweeps, widths = v.warps // 4, sweeps_of(v), {}
  local most_bytes = 0
  for _, sweep in ipairs(sweeps) do
    sweep.tile = 64 * consumers
    set_buffers(v, sweep)
    most_bytes = math.max(most_bytes, sweep.shared_bytes)
    local products = math.max(sweep.block, sweep.block // 2 + 32) * sweep.depth // 32
    sweep.block_cycles = math.max(consumers * products, products + 6 * sweep.block + 300)
  end
  for _, n in ipairs { v.tile_q, v.tile_kv, v.head_dim, v.v_head_dim } do
    widths[n] = true
  end
  return util.merge(shape.threads(v, consumers), {
    sweeps = sweeps,
    shared_bytes = most_bytes,
    widths = util.sorted_keys(widths),
    element_type = v.dtype.cuda,
  })
end

return family
