-- This file chooses the atom and the tilings of the warp family's forward, which uses mma.sync, from Volta on.
local costs = require "templates/families/warp/costs"
local operands = require "templates/narrow/operands"
local util = require "generator/lua/util"

local family = { has_narrow_products = true }

local TIGHT_REGISTERS = 235 -- a thread that would be comfortable only with more is close to spilling

local function has(v, feature)
  return util.contains(v.target.features, feature)
end

-- Returns a thread's registers for the accumulators of S and O, and for the softmax's two values for each row.
local function fragment_registers(v, v_head_dim)
  return v.tile_q // v.warps * (v.tile_kv + v_head_dim + 8) // 32
end

local function query_registers(v)
  local columns = operands.narrow_products(v) and v.head_dim * v.k_format.bits // 16 or v.head_dim
  return v.tile_q // v.warps * ((columns + 15) // 16) // 4
end

-- Returns whether the compiler would spill the addresses of the fragments, were it to keep them from block to block. It
-- is the more likely to where heads have many channels, or blocks wait in registers.
local function is_tight(v, other_registers)
  local is_crowded = v.head_dim > 128 or v.loader == "registers" and v.head_dim > 64
  return other_registers > TIGHT_REGISTERS or is_crowded
end

-- Returns the options of a forward's atom. A blind block is scored in runs of keys, so its scores are never all live.
local function forward_options(v, other_registers, tries_blind)
  local spare = tries_blind and not family.loads_arguments(v) and 24 or 0
  local holds_queries = other_registers + query_registers(v) <= 240 + spare
  return {
    forward = v,
    holds_queries = holds_queries,
    lane = is_tight(v, other_registers) and "OpaqueLane",
    run_keys = tries_blind and (holds_queries and v.tile_kv > 32 and 16 or 32),
  }
end

local function narrow_mma(v, a, b)
  return ("%s<%s, %s>"):format(has(v, "block_scale") and "UnitScaledMma" or "MmaM16N8K32", a, b)
end

local function score_mma(v)
  local format = v.k_format.cuda
  if not v.k_format.is_integer then
    return narrow_mma(v, format, format)
  end
  return has(v, "m16n8k16") and ("MmaM16N8K32<%s, %s>"):format(format, format) or ("QuarteredMma<%s>"):format(format)
end

-- Returns the C++ type of an atom whose GEMMs may take narrow operands. `plain(mma)` returns an M16N8Atom's type.
local function with_narrow_products(v, plain, wide_mma)
  local of_scores, of_values = operands.narrow_products(v)
  local scores = plain(of_scores and score_mma(v) or wide_mma)
  scores = of_scores and v.k_format.block and ("ScaledAtom<KeyFormat, %s>"):format(scores) or scores
  local laid = "LaidAtom<ValueFormat, WARP_ROWS / 16, %s>"
  local values = of_values and laid:format(narrow_mma(v, "E4m3", "ValueFormat")) or plain(wide_mma)
  return (of_scores or of_values) and ("SplitAtom<%s,\n                       %s>"):format(scores, values) or scores
end

local function m16n8(mma, needs)
  return {
    header = "families/warp/atom_m16n8.cuh",
    mma = mma,
    needs = needs,
    warp_rows = { 16, 32 },
    kv_step = 16,
    reads_tma_tiles = true,
    padded = util.rounder(8),
    weight_words = 0.5,
    operand_words = 0,
    registers = function(v)
      return fragment_registers(v, v.slice_dim)
    end,
    type = function(sizes, options)
      options = options or {}
      local arguments = ("/*HOLDS_QUERIES=*/%s"):format(options.holds_queries or false)
      if options.lane or options.run_keys then
        arguments = arguments .. ", Element, " .. (options.lane or "PlainLane")
      end
      arguments = arguments .. (options.run_keys and ", /*RUN_KEYS=*/" .. options.run_keys or "")
      local function plain(instruction)
        return ("M16N8Atom<%s, %s, %s>"):format(sizes, instruction, arguments)
      end
      return options.forward and with_narrow_products(options.forward, plain, mma) or plain(mma)
    end,
    options = forward_options,
  }
end

local AMPERE = m16n8("MmaM16N8K16<Element>", { "m16n8k16", "ldmatrix" })
local TURING = m16n8("MmaM16N8K8", { "m16n8k8", "ldmatrix" })
local VOLTA = {
  header = "families/warp/atom_m8n8k4.cuh",
  needs = { "m8n8k4" },
  warp_rows = { 16 },
  kv_step = 32,
  padded = util.rounder(32),
  weight_words = 0.5,
  operand_words = 0,
  registers = function(v)
    return fragment_registers(v, (v.slice_dim + 31) // 32 * 32)
  end,
  type = function(sizes)
    return ("M8N8K4Atom<%s>"):format(sizes)
  end,
}

-- Returns the atom for the target and dtype. Only Ampere's instruction takes BF16.
function family.atom(v)
  local older = v.half.name == "fp16" and not has(v, "m16n8k16") and (has(v, "m16n8k8") and TURING or VOLTA)
  local element = older and { header = "core/soft_dtypes.cuh", type = "Soft" .. v.half.cuda }
    or { header = "ptx/math.cuh", type = v.half.cuda }
  local flops_per_cycle = v.target.flops_per_cycle * costs.tensor_core_thirds // 3
  return util.merge(older or AMPERE, { element = element, flops_per_cycle = flops_per_cycle })
end

function family.tilings(v)
  local widest = math.max(v.head_dim, v.slice_dim)
  local of_scores, of_values = operands.narrow_products(v)
  if widest > 128 and of_values then
    return { { 64, 32, 4 }, { 64, 64, 4 } }
  elseif widest <= 64 and v.k_format.is_narrow and not of_scores then
    -- Unpacking K to 16 bits takes registers, so blocks are shorter. They are shorter still where block scales wait
    -- in registers, or where the GPU has no cp.async and so copies through registers.
    local has_room = has(v, "cp_async") and not v.is_block_scaled
    return { { 128, has_room and 64 or 32, 4 }, { 128, 32, 4 }, { 128, 64, 8 } }
  elseif widest <= 64 then
    -- Integer keys share scales in groups of 64, and a block that cuts those groups must load many more scales.
    local longest = v.k_format.is_integer and 64 or v.drops_weights and 48 or 80
    return { { 128, longest, 4 }, { 128, 64, 4 }, { 128, 32, 4 }, { 128, 64, 8 } }
  elseif widest <= 128 then
    return { { 128, 64, 4 }, { 128, 32, 4 }, { 128, 64, 8 }, { 64, 32, 4 } }
  end
  local tilings = { { 64, 64, 4 }, { 128, 64, 8 }, { 128, 32, 8 }, { 64, 32, 4 }, { 64, 16, 4 }, { 32, 16, 2 } }
  if family.is_lean(v) and family.loader_of(v) == "cp_async" then
    table.insert(tilings, 2, { 128, 96, 8 }) -- a warp reads Q again for each block, so longer blocks read less
  end
  return tilings
end

function family.short_tilings(v)
  local widest = math.max(v.head_dim, v.slice_dim)
  if not has(v, "cp_async") or v.loader == "tma" then -- these were chosen by timing the cp.async loader
    return {}
  elseif widest <= 64 and v.feature_registers == 0 then
    return { { 128, 64, 4 }, { 64, 32, 2 }, { 32, 32, 2 } }
  end
  return { widest <= 128 and { 64, 64, 4 } or { 128, 64, 8 } }
end

return require "templates/families/warp/schedule"(family)
