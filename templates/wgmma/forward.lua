-- The wgmma forward: which tilings are possible, what follows from one, and which to take or to try.
local cells = require "templates/cells"
local feature_registers = require "templates/feature_registers"
local operands = require "templates/narrow/operands"
local shape = require "templates/wgmma/shape"
local tile_bytes = require "templates/tile_bytes"
local util = require "generator/lua/util"

local family = {
  name = "wgmma",
  template = "wgmma/forward",
  tags = { "tile_q", "tile_kv", "stages" }, -- the tuning fields that its variants' names always show
  needs = shape.needs,
  has_narrow_products = true,
}

local BOOKKEEPING_REGISTERS = 16 -- the least that a consumer needs beside its fragments

local function qk_columns(v)
  return v.head_dim * v.k_format.bits // 16
end

-- The channels of one P V, and the registers that a consumer then needs for its fragments; consumer_fp8.cu.in explains.
local function product_registers(v)
  if not v.v_format.is_narrow then
    return v.v_head_dim, v.tile_kv * 3 // 4 + v.v_head_dim // 2
  elseif v.v_head_dim <= 128 then
    return v.v_head_dim, v.tile_kv * 5 // 8 + v.v_head_dim
  end
  local slice = v.v_head_dim // (v.v_head_dim % 32 == 0 and 4 or 2)
  return slice, math.max(v.tile_kv // 2, v.tile_kv // 8 + slice) + v.v_head_dim // 2
end

local function shared_bytes(v, q_stages, o_stages)
  local q = q_stages * tile_bytes(v.tile_q, qk_columns(v))
  local values = v.v_format.is_narrow and operands.laid_bytes(v) or tile_bytes(v.tile_kv, v.v_head_dim)
  local kv = v.stages * (tile_bytes(v.tile_kv, qk_columns(v)) + values)
  return q + kv + o_stages * tile_bytes(64, v.v_head_dim) + shape.barrier_bytes(v)
end

-- The buffers for Q and O take what the ring of K and V leaves.
local function buffers(v)
  local consumers = v.tile_q // 64
  for _, choice in ipairs { { 2, consumers }, { 1, consumers }, { 1, 1 } } do
    if shared_bytes(v, choice[1], choice[2]) <= v.target.shared_bytes then
      return choice[1], choice[2]
    end
  end
end

-- Returns why it leaves the problem to the next family, or nothing.
function family.declines(v)
  local unpacks = v.q_format ~= v.k_format or v.k_format.block or v.v_format.block
  if v.is_narrow and (unpacks or v.gathers) then
    return "family 'wgmma' takes narrow dtypes only as it multiplies them, and with no cache, holes or custom mask"
  end
  return math.max(v.head_dim, v.v_head_dim) > 256 and "family 'wgmma' has head sizes of at most 256" or nil
end

-- Returns why the variant is impossible, or nothing.
function family.check(v)
  if v.loader ~= "tma" then
    return ("loader is '%s'; the wgmma family has only 'tma'"):format(v.loader)
  end
  if v.tile_q % 64 ~= 0 or v.tile_q > 192 then
    return ("tile.q is %d; it must be 64, 128 or 192"):format(v.tile_q)
  end
  if v.warps ~= v.tile_q // 16 then
    return ("warps is %d; it must be tile.q / 16 = %d"):format(v.warps, v.tile_q // 16)
  end
  if v.tile_kv % operands.value_step(v) ~= 0 or v.tile_kv > 256 then
    return ("tile.kv is %d; it must be a multiple of %d, at most 256"):format(v.tile_kv, operands.value_step(v))
  end
  if v.stages > 8 then
    return ("stages is %d; it must be at most 8"):format(v.stages)
  end
  local tile = ("tile %dx%d"):format(v.tile_q, v.tile_kv)
  if not buffers(v) then
    local message = "%s with %d stages needs %d bytes of shared memory; %s has %d"
    return message:format(tile, v.stages, shared_bytes(v, 1, 1), v.target.name, v.target.shared_bytes)
  end
  local registers = select(2, product_registers(v)) + BOOKKEEPING_REGISTERS
  local limit = shape.registers(v, v.tile_q // 64).consumer or 255
  if registers > limit then
    return ("%s needs %d registers a thread; %d warps can have %d each"):format(tile, registers, v.warps, limit)
  end
  return cells.check(v, v.tile_q, v.tile_kv)
end

-- Tilings that between them serve every length well, the most general first.
function family.default(v)
  local widest = math.max(v.head_dim, v.v_head_dim)
  if v.v_format.is_narrow then
    local is_tight = feature_registers(v) >= (v.v_head_dim <= 64 and 50 or 10)
    return { { tile_q = 128, tile_kv = is_tight and 64 or 128, stages = widest <= 128 and 3 or 2 } }
  end
  -- Three consumers have no registers to spare, except for a cache alone beside blocks of 64.
  local beside_cache = v.cached and feature_registers(util.merge(v, { is_ragged = false, gathers = false }))
  local fits_three = feature_registers(v) < 10 or v.cached and beside_cache == 0 and widest > 96 and widest <= 128
  if not fits_three then
    local is_tight = feature_registers(v) >= 30
    local tile_kv = widest <= 96 and 128 or widest <= 128 and (is_tight and 96 or 128) or is_tight and 48 or 64
    tile_kv = feature_registers(v) < 50 and tile_kv or widest <= 128 and 64 or 32
    return { { tile_q = 128, tile_kv = cells.fit(v, tile_kv), stages = v.gathers and widest <= 64 and 3 or 2 } }
  elseif widest <= 64 then
    return { { tile_q = 192, tile_kv = 128, stages = 3 } }
  elseif widest <= 96 then
    return { { tile_q = 192, tile_kv = 96, stages = 2 } }
  elseif widest <= 128 then
    return { { tile_q = 128, tile_kv = 128, stages = 2 }, { tile_q = 192, tile_kv = 64, stages = 3 } }
  elseif widest <= 192 and v.v_head_dim <= 128 then
    return { { tile_q = 128, tile_kv = 128, stages = 2 } }
  elseif widest <= 160 then
    return { { tile_q = 128, tile_kv = 96, stages = 2 } }
  elseif widest <= 192 then
    return { { tile_q = 128, tile_kv = 64, stages = 3 } }
  end
  return { { tile_q = 128, tile_kv = 64, stages = 2 } }
end

-- Tilings for a search; those that `check` refuses are dropped. One consumer wins only on small problems, where the
-- block's size matters less.
function family.candidates()
  local tilings = {}
  for tile_q = 64, 192, 64 do
    for tile_kv = tile_q == 64 and 32 or 48, 256, tile_q == 64 and 32 or 16 do
      for stages = 2, 3 do
        tilings[#tilings + 1] = { tile_q = tile_q, tile_kv = tile_kv, stages = stages }
      end
    end
  end
  return tilings
end

-- Fills in the tuning fields that a spec left out.
function family.complete(v)
  local default = family.default(v)[1]
  v.tile_q = v.tile_q or v.warps and 16 * v.warps or default.tile_q
  v.tile_kv = v.tile_kv or default.tile_kv
  v.warps = v.warps or v.tile_q // 16
  v.loader, v.usual_loader = v.loader or "tma", "tma"
  if not v.stages then
    v.stages = default.stages
    while v.stages > 2 and not buffers(v) do
      v.stages = v.stages - 1
    end
  end
end

-- Cycles for one block, by the number of busy consumers; fitted to an H100. Consumers share the tensor cores and the
-- exponential units, and none can be quicker than its own products followed by its own softmax.
local function block_cycles(v)
  local score_step = math.max(v.tile_kv // 2, v.tile_kv // 4 + 16)
  local products = (qk_columns(v) + 15) // 16 * score_step + v.tile_kv * v.v_head_dim * v.v_format.bits // 512
  local shared_units = math.max(products * 104 // 100, v.tile_kv * 52 // 10)
  local alone, in_company = products + 5 * v.tile_kv + 200, products + 8 * v.tile_kv + 200
  return { alone, math.max(in_company, 2 * shared_units), math.max(in_company, 3 * shared_units) }
end

-- The values that the templates take, beside the variant's own fields.
function family.derive(v)
  local consumers = v.tile_q // 64
  local q_stages, o_stages = buffers(v)
  local scores, values = { dtype = v.k_format, n = v.tile_kv }, { dtype = v.v_format, n = (product_registers(v)) }
  return util.merge(shape.threads(v, consumers), {
    q_stages = q_stages,
    o_stages = o_stages,
    shared_bytes = shared_bytes(v, q_stages, o_stages),
    shapes = { scores, (scores.dtype ~= values.dtype or scores.n ~= values.n) and values or nil },
    product_dim = values.n,
    block_cycles = block_cycles(v),
    tile_cycles = 1500,
  })
end

return family
