-- This file decides the wgmma forward's tilings: which are possible, what follows from one, and which are the defaults
-- and the tuner's candidates.
local cells = require "templates/features/custom_mask/cells"
local costs = require("templates/families/wgmma/costs").forward
local division = require "templates/work/division"
local operands = require "templates/narrow/operands"
local shape = require "templates/families/wgmma/shape"
local tile_bytes = require "templates/core/tile_bytes"
local units = require "templates/features/block_sparse/units"
local util = require "generator/lua/util"

local family = {
  template = "families/wgmma/forward",
  tags = { "tile_q", "tile_kv", "stages" }, -- the tuning fields that its variants' names always show
  needs = shape.needs,
  has_narrow_products = true,
}

local BOOKKEEPING_REGISTERS = 16 -- the least that a consumer needs beside its fragments
local COMFORTABLE_REGISTERS = 30 -- and what keeps it from spilling, without features

-- Returns whether the kernel unpacks K and V to 16 bits. It does that for a plain FP8 cache with 16-bit queries.
local function unpacks_blocks(v)
  local function is_fp8(format)
    return format.is_narrow and not format.block
  end
  return v.gathers and not v.q_format.is_narrow and is_fp8(v.k_format) and is_fp8(v.v_format) or false
end

-- Returns the variant as its consumers see it, with K and V in the dtypes that they multiply.
local function as_multiplied(v)
  return unpacks_blocks(v) and util.merge(v, { k_format = v.half, v_format = v.half, unpacks_blocks = true }) or v
end

local function qk_columns(v)
  return v.head_dim * v.k_format.bits // 16
end

-- Returns whether an FP8 P V takes over 128 keys at a time, as consumer_fp8_long.cu.in describes.
function family.has_long_blocks(v)
  return as_multiplied(v).v_format.is_narrow and v.v_head_dim <= 128 and v.tile_kv > 128 or false
end

-- Returns whether an FP8 P V must wait until the scores are dead, because the registers cannot hold both the scores and
-- its accumulator.
local function product_waits(v)
  return family.has_long_blocks(v) or v.v_format.is_narrow and v.v_head_dim > 128 or false
end

-- Returns whether the softmax takes INT8's accumulators as they are, as narrow/integer_scores.cuh describes.
function family.weighs_integers(v)
  return v.precision == "int8" and v.v_format.is_narrow and v.scores_are_plain and v.tile_kv % 64 == 0
end

-- Returns which of the consumer_*.cu.in files has the variant's main loop.
local function consumer_schedule(v)
  if not v.v_format.is_narrow then
    return "half"
  end
  return family.has_long_blocks(v) and "fp8_long" or product_waits(v) and "fp8_sliced" or "fp8_overlapped"
end

-- Returns the channels of one P V MMA, and the registers that a consumer thread then needs for its fragments.
local function product_registers(v)
  if not v.v_format.is_narrow then
    return v.v_head_dim, v.tile_kv * 3 // 4 + v.v_head_dim // 2
  elseif not product_waits(v) then
    return v.v_head_dim, v.tile_kv * 5 // 8 + v.v_head_dim
  end
  local slice = v.v_head_dim // (v.v_head_dim <= 128 and 1 or v.v_head_dim % 32 == 0 and 4 or 2)
  local products = math.min(2 * slice, v.v_head_dim) // 2
  return slice + operands.total_channels(v), math.max(v.tile_kv // 2, v.tile_kv // 8 + products) + v.v_head_dim // 2
end

-- Returns whether TMA can load the variant's bias. Such a variant does not pack heads, since a box has one head's rows.
local function may_bring_bias(v)
  return v.score_tensor_is_16_bit and not (v.gathers or v.has_lower or v.is_narrow) or false
end

-- Returns whether TMA loads the bias into shared memory beside V. The bias's blocks must begin on 16 bytes. It takes
-- three stages, because a stage's bias is read before the stage ahead of it is free.
local function brings_bias(v)
  return may_bring_bias(v) and v.tile_kv % 64 == 0 and v.stages >= 3
end

-- Returns whether a launch may form clusters of two CTAs that share K and V by TMA multicast. Both must walk the same
-- blocks, and load nothing of their own with them. Kernels that are bound by instruction issue or registers, rather
-- than by power, would lose by it.
local function clusters(v)
  local gains = shape.is_lean(v) and (not v.is_narrow or product_waits(v))
  gains = gains and not v.walks_lists
  return gains and not (v.is_ragged or v.gathers or v.has_lower or v.reads_score_tensor or v.skips_blocks)
end

local function shared_bytes(v, q_stages, o_stages)
  local q = q_stages * tile_bytes(v.tile_q, qk_columns(v))
  local values = v.v_format.is_narrow and operands.laid_bytes(v) or tile_bytes(v.tile_kv, v.v_head_dim)
  values = values + (brings_bias(v) and tile_bytes(v.tile_q, v.tile_kv) or 0)
  local keys = tile_bytes(v.tile_kv, qk_columns(v)) + (family.weighs_integers(v) and 1024 or 0)
  local kv = v.stages * (keys + values)
  -- The queue of a ragged batch under a mask function leaves little room for a third consumer's or an unpacker's gates.
  local has_many_gates = v.tile_q > 128 or v.unpacks_blocks and v.stages > 2
  local barriers = shape.barrier_bytes(v) + (v.skips_blocks and v.is_ragged and has_many_gates and 512 or 0)
  return q + kv + o_stages * tile_bytes(64, v.v_head_dim) + barriers
end

-- Returns the registers that keep a consumer thread from spilling.
local function wanted_registers(v)
  return select(2, product_registers(v)) + COMFORTABLE_REGISTERS + v.feature_registers
end

-- Returns whether two CTAs that walk lists share an SM. Each list has only 64 rows to serve, so it takes a second CTA
-- to keep the tensor cores busy during a softmax, and enough loads in flight.
local function pairs_lists(v)
  local has_registers = not v.unpacks_blocks and wanted_registers(v) <= shape.PAIRED.consumer_registers
  return v.walks_lists and v.tile_q == 64 and has_registers and shape.two_fit(v, shared_bytes(v, 1, 1))
end

-- Returns the numbers of buffers for Q and for O that fit beside the ring of K and V, or nothing if one of each does
-- not fit.
local function buffers(v)
  local consumers = v.tile_q // 64
  for _, choice in ipairs { { 2, consumers }, { 1, consumers }, { 1, 1 } } do
    local bytes = shared_bytes(v, choice[1], choice[2])
    if bytes <= v.target.shared_bytes and (shape.two_fit(v, bytes) or not pairs_lists(v)) then
      return choice[1], choice[2]
    end
  end
end

-- Returns whether this schedule is the family's for the problem. families/wide has the other.
function family.covers(v)
  return not v.is_wide
end

-- Returns why this family leaves the problem to the next one, or nothing.
function family.declines(v)
  local unpacks = v.q_format ~= v.k_format or v.is_block_scaled
  if v.k_format.name == "int4" then
    return "wgmma has no instruction for int4"
  elseif v.is_narrow and (unpacks or v.gathers) and not unpacks_blocks(v) then
    return "family 'wgmma' takes narrow dtypes as it multiplies them, with no cache, holes or custom mask;"
      .. " or with those, as an FP8 K and V beside a 16-bit Q"
  end
end

-- Returns whether a tiling that names no family is meant for the next one. Existing specs give `warp` tilings for an
-- FP8 cache in that way.
family.yields = unpacks_blocks

-- Returns whether the decode pass serves some lengths better. The descriptor's `leaves` says which.
function family.needs_decode(v)
  return v.cached or not division.is_possible(v) or may_bring_bias(v)
end

-- Returns why the variant is impossible, or nothing.
function family.check(given)
  local v = as_multiplied(given)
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
  local widest = shape.widest_product(shape.threads(v, v.tile_q // 64).threads)
  if v.tile_kv > widest then
    return ("tile.kv is %d; with this many warps it must be at most %d"):format(v.tile_kv, widest)
  end
  return cells.check(v, v.tile_q, v.tile_kv)
end

local function tiling(tile_q, tile_kv, stages)
  return { tile_q = tile_q, tile_kv = tile_kv, stages = stages }
end

-- Returns whether the registers let two CTAs share an SM. With one consumer each they hide each other's waits, which
-- short tiles are full of.
local function has_pairing_registers(v)
  return v.tile_q == 64 and not v.is_narrow and wanted_registers(v) <= 128
end

-- Returns the keys of a default block, at most `tile_kv`. INT8 has scales for groups of 64 keys. A kernel whose blocks
-- cut those groups must load many more scales, and takes 20% to 45% longer.
local function fit_block(v, tile_kv)
  return v.k_format.is_integer and tile_kv > 64 and tile_kv // 64 * 64 or cells.fit(v, tile_kv)
end

-- Returns the default tilings for a variant whose features need few registers. In a varlen batch the producer takes
-- some of the consumers' registers, so blocks are shorter there.
local function lean_tilings(v, widest)
  if v.k_format.is_integer and widest <= 96 then
    return { tiling(192, 64, 4) } -- scaling INT8 scores back to floats takes the registers of a longer block
  elseif widest <= 64 and v.is_ragged and v.has_lower then
    return { tiling(192, 64, 4) } -- the window's lower bound takes registers, and would hide much of a longer block
  elseif widest <= 64 then
    return { tiling(192, v.is_ragged and 112 or 128, 3) }
  elseif widest <= 96 then
    return { tiling(192, v.is_ragged and widest > 80 and 80 or 96, 2) }
  elseif widest <= 128 then
    return { tiling(128, 128, 2), tiling(192, 64, 3) }
  elseif widest <= 192 and v.v_head_dim <= 128 then
    return { tiling(128, 128, 2) }
  elseif widest <= 160 then
    return { tiling(128, fit_block(v, 96), 2) }
  end
  return { tiling(128, 64, widest <= 192 and 3 or 2) }
end

-- Returns the default tilings for an FP8 P V. Where no score needs restoring, the registers that quantising reserves
-- for that can go to a mask, or to a varlen batch.
local function fp8_tilings(v, widest)
  local restores = v.k_format.instruction ~= "fp8" and not family.weighs_integers(util.merge(v, { tile_kv = 256 }))
  local has_spare = v.quantises and not restores and v.scores_are_plain and widest <= 128
  local spare = not has_spare and 0 or v.is_ragged and 1 or 11 -- a ragged batch's dealer takes most of them
  local is_tight = v.feature_registers >= (v.v_head_dim <= 64 and 50 or 10 + spare)
  local is_lean = shape.is_lean(v) or has_spare and v.feature_registers - v.lookup_registers < 10
  local has_room = widest <= 128 and not restores and is_lean
  return { tiling(128, is_tight and 64 or 128, widest <= 128 and 3 or 2), has_room and tiling(128, 256, 2) or nil }
end

-- Returns a default tiling that leaves registers for the features.
local function roomy_tiling(v, widest)
  local registers = v.feature_registers
  if registers >= 50 then
    return tiling(128, widest <= 128 and 64 or 32, v.gathers and widest <= 64 and 3 or 2)
  elseif widest <= 128 and brings_bias(util.merge(v, tiling(128, 64, 3))) then
    return tiling(128, widest <= 64 and 128 or 64, 3)
  end
  -- Under a window a block may begin at any key, and so cuts INT8's groups. A thread then holds a scale for each
  -- of its keys, instead of one for each group.
  local holds_many_scales = v.k_format.is_integer and v.has_lower
  local is_tight = registers >= 30 or holds_many_scales and widest <= 128
  local tile_kv = widest <= 96 and 128 or widest <= 128 and (is_tight and 96 or 128) or is_tight and 48 or 64
  return tiling(128, fit_block(v, tile_kv), v.gathers and widest <= 64 and 3 or 2)
end

-- Returns the default tilings for walking a band, which between them serve every length well.
local function band_tilings(v)
  local widest = math.max(v.head_dim, v.v_head_dim)
  if unpacks_blocks(v) then -- a stage is busy for longer, so there are more of them
    local keys = widest <= 64 and 128 or widest <= 128 and 96 or 32
    local tile_kv = v.feature_registers >= 30 and math.min(keys, widest <= 128 and 64 or 16) or keys
    return { tiling(128, cells.fit(v, tile_kv), widest > 64 and widest <= 128 and 3 or 4) }
  elseif v.v_format.is_narrow then
    return fp8_tilings(v, widest)
  end
  -- Three consumer warpgroups have no registers to spare for features, except for a cache with blocks of 64 keys.
  local only_looks_up = v.is_ragged and v.gathers and v.feature_registers == v.lookup_registers + v.window_registers
  local is_lean = shape.is_lean(v) or only_looks_up and widest > 96 and widest <= 128
  local defaults = is_lean and lean_tilings(v, widest) or { roomy_tiling(v, widest) }
  if v.feature_registers == 0 and not v.is_narrow then -- for problems that leave SMs idle
    defaults[#defaults + 1] = widest <= 64 and tiling(128, 128, 3) or tiling(64, 64, 2)
    if widest <= 64 then -- for short rows that blocks of 128 would pad too much
      defaults[#defaults + 1] = v.mask == "none" and tiling(192, 80, 3) or tiling(192, 64, 4)
    end
  end
  if v.is_ragged and v.gathers and widest <= 64 and v.feature_registers < 30 then
    defaults[#defaults + 1] = tiling(192, 64, 4)
  elseif v.has_lower and not is_lean and widest <= 128 and defaults[1].tile_kv > 64 then
    defaults[#defaults + 1] = tiling(128, 64, 4) -- a narrow window would leave much of a longer block hidden
  end
  local short = tiling(64, 64, 3) -- for short tiles, if two such CTAs can share an SM
  defaults[#defaults + 1] = has_pairing_registers(util.merge(v, short)) and widest <= 64 and short or nil
  return defaults
end

-- Returns the default tilings for walking lists: one for every layout, and one for those with blocks of 128.
local function list_tilings(v)
  local widest = math.max(v.head_dim, v.v_head_dim)
  local large = v.is_narrow and band_tilings(v)[1] or roomy_tiling(v, widest)
  local has_small_stages = widest <= 64 and not v.reads_score_tensor or widest <= 128 and v.v_format.is_narrow
  return { tiling(units.LEAST, math.min(large.tile_kv, units.LEAST), has_small_stages and 4 or 2), large }
end

-- Returns the default tilings. The most general is first.
function family.default(v)
  return v.walks_lists and list_tilings(v) or band_tilings(v)
end

-- Returns the tuner's candidates; those that `check` refuses are dropped later. One consumer warpgroup wins only on
-- small problems, where the block's size matters less, so it gets fewer sizes.
function family.candidates()
  local tilings = {}
  for tile_q = 64, 192, 64 do
    for tile_kv = tile_q == 64 and 32 or 48, 256, tile_q == 64 and 32 or 16 do
      for stages = 2, 3 do
        tilings[#tilings + 1] = tiling(tile_q, tile_kv, stages)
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
    while v.stages > 2 and not buffers(as_multiplied(v)) do
      v.stages = v.stages - 1
    end
  end
end

-- Returns the estimated cycles for one block with one, two and three busy consumers; the constants are fitted to an
-- H100. Consumers share the tensor cores and the exponential units, and none can be quicker than its own MMAs followed
-- by its own softmax.
local function block_cycles(v)
  local score_step = math.max(v.tile_kv // 2, v.tile_kv // 4 + 16)
  local products = (qk_columns(v) + 15) // 16 * score_step + v.tile_kv * v.v_head_dim * v.v_format.bits // 512
  local exponentials = v.tile_kv * costs.exponential_tenths_per_key // 10 + costs.exponential_per_block
  local shared_units = math.max(products * costs.tensor_core_percent // 100, exponentials)
  local alone = products + costs.softmax_per_key * v.tile_kv + costs.softmax_per_block
  local contention = family.has_long_blocks(v) and costs.long_block_contention_per_key or costs.contention_per_key
  local in_company, lookup = alone + contention * v.tile_kv, v.gathers and costs.lookup_per_block or 0
  return { alone, math.max(in_company, 2 * shared_units) + lookup, math.max(in_company, 3 * shared_units) + lookup }
end

-- Returns the estimated cycles that an SM takes to read a block of K and V from DRAM.
local function reading_cycles(v)
  local bytes = v.tile_kv * (v.head_dim * v.k_format.bits + v.v_head_dim * v.v_format.bits) // 8
  return bytes * (100 + costs.reading_percent_per_consumer * v.tile_q // 64) // (100 * costs.bytes_per_cycle)
end

-- Returns whether partly masked blocks get a loop of their own. That second loop takes half as long again to compile,
-- and gains only where the softmax bounds the speed.
local function peels_mixed(v)
  local is_narrow = v.v_format.is_narrow and not product_waits(v)
  return shape.is_lean(v) and (is_narrow or v.head_dim + v.v_head_dim <= 160 and v.mask ~= "none")
end

-- Returns the step of a long block's softmax after which P V starts. If it started sooner, ptxas would spill.
local function roomy_step(v)
  return math.min(v.v_head_dim == 128 and not v.is_ragged and 4 or 6, v.tile_kv // 32 - 1)
end

-- Returns the values that the templates take, beside the variant's own fields.
function family.derive(given)
  local v = as_multiplied(given)
  local consumers = v.tile_q // 64
  local q_stages, o_stages = buffers(v)
  local scores, values = { dtype = v.k_format, n = v.tile_kv }, { dtype = v.v_format, n = (product_registers(v)) }
  local wanted, cycles = wanted_registers(v), block_cycles(v)
  local two_fit = shape.two_fit(v, shared_bytes(v, q_stages, o_stages))
  local resident = two_fit and (has_pairing_registers(v) or pairs_lists(v)) and 2 or 1
  local paired_lookup = resident > 1 and v.gathers and costs.paired_lookup_per_block or 0
  local roles = pairs_lists(v) and shape.PAIRED or shape.threads(v, consumers, not v.v_format.is_narrow and wanted)
  local shapes = scores.dtype ~= values.dtype and { scores, values }
    or shape.products(roles.threads, scores.dtype, { scores.n, values.n })
  return util.merge(roles, division.derive(given, v.v_head_dim), {
    packs_heads = division.is_possible(given) and not may_bring_bias(v),
    brings_bias = brings_bias(v),
    by_pointer = { o = v.out_dtype == "fp32" }, -- the tensors that TMA does not move
    clusters = clusters(v) and resident == 1,
    -- Other tiles are quick to find, or take long enough to hide that. A mask's survey takes a whole warp for one tile.
    deals_hands = (v.is_ragged or resident > 1) and not (v.skips_blocks or v.walks_lists),
    peels_mixed = peels_mixed(v),
    -- Its first tile follows from the arguments alone.
    starts_early = not (v.is_ragged or v.gathers or v.is_narrow or v.walks_lists),
    trims_blocks = shape.trims_blocks(v),
    q_stages = q_stages,
    o_stages = o_stages,
    shared_bytes = shared_bytes(v, q_stages, o_stages),
    shapes = shapes,
    widest_product = shape.widest_product(roles.threads),
    product_dim = values.n,
    consumer = consumer_schedule(v),
    roomy_step = roomy_step(v),
    resident_ctas = resident,
    block_cycles = { cycles[resident] + paired_lookup, cycles[2], cycles[3] },
    tile_cycles = costs.tile + costs.tile_per_consumer * consumers,
    masking_cycles = v.has_lower and costs.window_per_key * v.tile_kv or 0,
    reading_cycles = resident * reading_cycles(given),
    join_cycles = costs.join + costs.join_per_row * v.tile_q,
    further_join_cycles = costs.join_per_row * math.max(v.v_head_dim - 64, 0) // 64, -- for a row's other channels
    tests_signs = not family.weighs_integers(v),
  })
end

return family
