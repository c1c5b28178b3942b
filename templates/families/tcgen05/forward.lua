-- This file decides the tcgen05 forward's problems and tilings. Its tile is always two halves of 128 rows.
local division = require "templates/work/division"
local operands = require "templates/narrow/operands"
local tile_bytes = require "templates/core/tile_bytes"
local util = require "generator/lua/util"

local TILE_Q, WARPS, WIDEST_QK, WIDEST_V = 256, 8, 192, 128
local BOOKKEEPING_BYTES = 3072 -- of shared memory, for the mbarriers, the work queue and the dealer

-- The cost estimates' constants, in cycles. They are guesses, since no GPU has timed this family.
local COSTS = { overhead_percent = 115, block_latency = 400, tile = 2500, join = 14000 }

-- The kind of tcgen05.mma that multiplies each dtype, and the code by which an instruction descriptor names the dtype.
local INSTRUCTIONS = {
  fp16 = { kind = "F16", type = 0 },
  bf16 = { kind = "F16", type = 1 },
  e4m3 = { kind = "FP8", type = 0 },
  e5m2 = { kind = "FP8", type = 1 },
  mxfp8 = { kind = "MXFP8", type = 0 },
  nvfp4 = { kind = "NVFP4", type = 1 },
}

local family = {
  template = "families/tcgen05/forward",
  tags = { "tile_q", "tile_kv", "stages" },
  has_narrow_products = true,
}

function family.needs()
  return { "tma" }
end

-- A target's features say which narrow dtypes mma.sync multiplies, and the shared rules go by them. This returns the
-- variant as those rules must see it here, where every narrow float has an instruction.
local function as_multiplied(v)
  return util.merge(v, { target = util.merge(v.target, { features = { "fp8", "block_scale" } }) })
end

-- Returns why this family leaves the problem to the next one, or nothing.
function family.declines(v)
  local machine = v.target.machine or v.target
  local of_scores, of_values = operands.narrow_products(as_multiplied(v))
  if not (v.target.tensor_columns and machine.tensor_columns) then
    local lacking = v.target.tensor_columns and machine or v.target
    return ("family 'tcgen05' needs tensor memory, which %s lacks"):format(lacking.name)
  elseif v.head_dim > WIDEST_QK or v.v_head_dim > WIDEST_V then
    return ("family 'tcgen05' takes a head_dim up to %d, and a v_head_dim up to %d"):format(WIDEST_QK, WIDEST_V)
  elseif v.needs_plain_tiles then
    return "family 'tcgen05' takes no custom mask, no block_sparse and no dropout"
  elseif v.k_format.is_integer then
    return ("family 'tcgen05' does not multiply %s"):format(v.k_format.name)
  elseif v.k_format.is_narrow and not of_scores or v.v_format.is_narrow and not of_values then
    return "family 'tcgen05' takes narrow floats only as it multiplies them: with Q in K's dtype, and no cache or holes"
  end
end

-- Returns the words that the block scales of one query or key fill.
local function score_scale_words(v)
  return v.k_format.block and (v.head_dim // v.k_format.block + 3) // 4 or 0
end

-- Returns the columns of tensor memory that the two halves use, as products.cuh lays them out.
local function used_columns(v)
  return 2 * (v.tile_kv + util.rounder(32)(v.v_head_dim) + 8 * score_scale_words(v))
end

local function shared_bytes(v, q_stages)
  local columns = v.head_dim * v.k_format.bits // 16
  local values = v.v_format.is_narrow and operands.laid_bytes(v) or tile_bytes(v.tile_kv, v.v_head_dim)
  local weight_scales = v.v_format.bits == 4 and TILE_Q * v.tile_kv // 16 or 0
  local blocks = v.stages * (tile_bytes(v.tile_kv, columns) + values)
  return q_stages * tile_bytes(TILE_Q, columns) + blocks + weight_scales + BOOKKEEPING_BYTES
end

-- Returns why the variant is impossible, or nothing.
function family.check(v)
  local step = v.is_block_scaled and 64 or 32
  if v.loader ~= "tma" then
    return ("loader is '%s'; the tcgen05 family has only 'tma'"):format(v.loader)
  elseif v.tile_q ~= TILE_Q then
    return ("tile.q is %d; in the tcgen05 family it must be %d"):format(v.tile_q, TILE_Q)
  elseif v.warps ~= WARPS then
    return ("warps is %d; in the tcgen05 family it must be %d"):format(v.warps, WARPS)
  elseif v.tile_kv % step ~= 0 or v.tile_kv < 64 or v.tile_kv > 128 then
    return ("tile.kv is %d; it must be a multiple of %d, from 64 to 128"):format(v.tile_kv, step)
  elseif v.stages < 2 or v.stages > 8 then
    return ("stages is %d; it must be from 2 to 8"):format(v.stages)
  elseif used_columns(v) > v.target.tensor_columns then
    local message = "tile.kv is %d, which needs %d columns of tensor memory; %s has %d"
    return message:format(v.tile_kv, used_columns(v), v.target.name, v.target.tensor_columns)
  elseif shared_bytes(v, 1) > v.target.shared_bytes then
    local message = "tile %dx%d with %d stages needs %d bytes of shared memory; %s has %d"
    return message:format(TILE_Q, v.tile_kv, v.stages, shared_bytes(v, 1), v.target.name, v.target.shared_bytes)
  end
end

local function is_possible(v, tile_kv, stages)
  local tuning = { tile_q = TILE_Q, tile_kv = tile_kv, stages = stages, warps = WARPS, loader = "tma" }
  return not family.check(util.merge(v, tuning))
end

-- Returns a tiling with this block and the most stages that fit, up to 512 keys in flight.
local function tiling(v, tile_kv)
  local stages = math.max(512 // tile_kv, 2)
  while stages > 2 and not is_possible(v, tile_kv, stages) do
    stages = stages - 1
  end
  return { tile_q = TILE_Q, tile_kv = tile_kv, stages = stages }
end

-- Returns the default tiling. A thread holds a whole row of a block's scores, so features that need registers get
-- shorter blocks.
function family.default(v)
  local registers = v.feature_registers - v.lookup_registers
  local tile_kv = registers >= 20 and 64 or registers >= 10 and 96 or 128
  while tile_kv > 64 and not is_possible(v, tile_kv, 2) do
    tile_kv = tile_kv - 32
  end
  return { tiling(v, tile_kv) }
end

-- Returns the tuner's candidates; those that `check` refuses are dropped later.
function family.candidates(v)
  local tilings = {}
  for tile_kv = 64, 128, 32 do
    tilings[#tilings + 1] = tiling(v, tile_kv)
    tilings[#tilings + 1] = { tile_q = TILE_Q, tile_kv = tile_kv, stages = 2 }
  end
  return tilings
end

-- Fills in the tuning fields that a spec left out.
function family.complete(v)
  v.tile_q, v.warps = v.tile_q or TILE_Q, v.warps or WARPS
  v.tile_kv = v.tile_kv or family.default(v)[1].tile_kv
  v.stages = v.stages or tiling(v, v.tile_kv).stages
  v.loader, v.usual_loader = v.loader or "tma", "tma"
end

function family.needs_decode()
  return true
end

-- Returns the cycles of one half's products and of its exponentials for a block, and how many of every 32 scores take
-- the polynomial. It relieves the special function units where they would be no quicker than the tensor cores.
local function half_cycles(v)
  local depth = (v.head_dim * v.k_format.bits + v.v_head_dim * v.v_format.bits) // 16
  local products = 2 * 128 * v.tile_kv * depth // v.target.flops_per_cycle
  local exponentials = 128 * v.tile_kv // v.target.exponentials_per_cycle
  local polynomial_scores = exponentials >= products and 4 or 0
  return products, exponentials * (32 - polynomial_scores) // 32, polynomial_scores
end

-- Returns the values that the templates take, beside the variant's own fields.
function family.derive(v)
  local scores, values = INSTRUCTIONS[v.k_format.name], INSTRUCTIONS[v.v_format.name]
  local q_stages = shared_bytes(v, 2) <= v.target.shared_bytes and 2 or 1
  local products, exponentials, polynomial_scores = half_cycles(v)
  local lone_cycles = products + exponentials + COSTS.block_latency
  local producer_registers = v.is_ragged and 88 or 72
  return util.merge(operands.derive(as_multiplied(v)), division.derive(as_multiplied(v), v.v_head_dim), {
    -- Varlen keys are gathered too, because Blackwell's TMA has faulted on the sliding maps of core/box.cuh.
    gathers = v.gathers or v.packed,
    deals_hands = v.is_ragged and not v.skips_blocks, -- a mask's survey takes a whole warp for one tile
    score_kind = scores.kind,
    value_kind = values.kind,
    key_type = scores.type,
    value_type = values.type,
    weight_type = v.v_format.bits == 8 and INSTRUCTIONS.e4m3.type or values.type,
    score_scale_words = score_scale_words(v),
    early_keys = v.tile_kv - math.max(operands.value_step(v), 32),
    headroom_log2 = v.v_format.is_narrow and 0 or v.half.precision_bits, -- narrow weights have no range to spare
    polynomial_scores = polynomial_scores,
    tests_signs = false,
    tensor_columns = v.target.tensor_columns,
    q_stages = q_stages,
    shared_bytes = shared_bytes(v, q_stages),
    threads = 128 + 32 * WARPS,
    producer_registers = producer_registers,
    consumer_registers = (504 - producer_registers) // 2,
    block_cycles = math.max(2 * math.max(products, exponentials) * COSTS.overhead_percent // 100, lone_cycles),
    lone_block_cycles = lone_cycles,
    tile_cycles = COSTS.tile,
    join_cycles = COSTS.join,
  })
end

return family
