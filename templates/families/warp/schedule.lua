-- This function completes a family that uses families/warp/forward.cu.in with its limits, its default tilings and the
-- template's values.
--
-- A family gives:
--   atom(v)        the MMA atom that it would use: its header, type, needed instructions and limits. For each row,
--                  the atom holds padded(channels) accumulator words, weight_words for each element of P, and
--                  operand_words of operands
--   tilings(v)     { tile_q, tile_kv, warps } triples, the best first; the default is the first that suits the target
--   short_tilings(v)  optionally, triples that are further defaults, for short sequences
local cells = require "templates/features/custom_mask/cells"
local costs = require "templates/families/warp/costs"
local division = require "templates/work/division"
local operands = require "templates/narrow/operands"
local tile_bytes = require "templates/core/tile_bytes"
local units = require "templates/features/block_sparse/units"
local util = require "generator/lua/util"

local BOOKKEEPING_REGISTERS = 32 -- the least that a thread needs beside its fragments
local COMFORT_REGISTERS = 22 -- the further margin that keeps a thread from spilling
local NARROW_REGISTERS = 12 -- for scales, and the separate accumulator of one block's MMA
local ARGUMENT_REGISTERS = 8 -- for the kernel's arguments, on GPUs that load them
local ENOUGH_CANDIDATES = 24

local function default_loader(v)
  return util.contains(v.target.features, "cp_async") and "cp_async" or "registers"
end

-- Returns the loader that a variant has or will get. Defaults are chosen before its `loader` field is filled in.
local function loader_of(v)
  return v.loader or default_loader(v)
end

-- Returns whether a kernel's arguments occupy registers. Before Blackwell, an instruction reads them straight from
-- constant memory.
local function loads_arguments(v)
  return v.target.capability >= 100
end

-- Returns whether a variant reads contiguous 16-bit keys, and has no feature that needs registers.
local function is_lean(v)
  return v.feature_registers == 0 and not (v.is_narrow or v.gathers or v.walks_lists)
end

-- Returns how many CTAs fit in an SM's registers if a thread takes about `wanted`. Each of the SM's four schedulers has
-- a quarter of the registers, so a thread gets fewer than that unless the count of warps is a multiple of four. Only
-- kernels that load their arguments then spill, so only their count is rounded down.
local function ctas_by_registers(v, wanted)
  local warps = 65536 // (32 * math.min(wanted, 255))
  return (loads_arguments(v) and warps // 4 * 4 or warps) // v.warps
end

return function(family)
  family.template, family.tags = "families/warp/forward", { "tile_q", "tile_kv", "warps" }
  family.default_loader, family.loader_of = default_loader, loader_of
  family.loads_arguments, family.is_lean = loads_arguments, is_lean

  local function narrow_products(v)
    if family.has_narrow_products then
      return operands.narrow_products(v)
    end
  end

  local function shared_bytes(v)
    local of_scores, of_values = narrow_products(v)
    local columns = of_scores and v.head_dim * v.k_format.bits // 16 or v.head_dim
    local q = tile_bytes(v.tile_q, math.max(columns, v.slice_dim))
    local values = of_values and operands.laid_bytes(v) or tile_bytes(v.tile_kv, v.slice_dim)
    return q + tile_bytes(v.tile_kv, columns) + values + (v.loader == "tma" and 24 or 0)
  end

  -- Returns how many CTAs fit in an SM's shared memory. GPUs whose limit for a CTA is 1 KiB short of the SM's reserve
  -- that much for each CTA.
  local function ctas_by_memory(v, bytes)
    local reserved = v.target.sm_shared_bytes - v.target.shared_bytes == 1024 and 1024 or 0
    return v.target.sm_shared_bytes // ((bytes or shared_bytes(v)) + reserved)
  end

  local function registers(v)
    local of_scores, of_values = narrow_products(v)
    local unpacks = v.k_format.is_narrow and not of_scores or v.v_format.is_narrow and not of_values
    local waiting = tile_bytes(v.tile_kv, math.max(v.head_dim, v.slice_dim)) // (128 * v.warps)
    -- A tile that waits in registers counts double: its loads need addresses while the MMAs use the most registers.
    local loads = (v.loader == "registers" or unpacks) and 2 * waiting or 0
    -- Plain FP8 codes beside a 16-bit Q take half as many, and have no scales.
    local needs_more = of_scores or of_values or v.is_block_scaled or v.q_format.is_narrow
    local is_plain = v.k_format.is_narrow and v.v_format.is_narrow and not needs_more
    loads = is_plain and waiting or loads + (v.is_narrow and NARROW_REGISTERS or 0)
    return family.atom(v).registers(v) + loads + BOOKKEEPING_REGISTERS
  end

  local function kv_step(v)
    return math.max(family.atom(v).kv_step, select(2, narrow_products(v)) and operands.value_step(v) or 0)
  end

  -- families/latent has the family's schedule for the other problems.
  function family.covers(v)
    return not v.shares_keys
  end

  function family.needs(v)
    local needs, loader = { table.unpack(family.atom(v).needs) }, loader_of(v)
    needs[#needs + 1] = loader ~= "registers" and loader or nil
    return family.has_narrow_products and operands.add_needs(v, needs) or needs
  end

  -- The decode pass serves few queries better, since it keeps more loads in flight.
  function family.needs_decode()
    return true
  end

  function family.check(v)
    local atom = family.atom(v)
    if v.k_format.is_integer and not narrow_products(v) then
      return ("%s has no tensor cores for %s beside %s"):format(v.target.name, v.k_format.name, v.half.name)
    elseif v.stages ~= 1 then
      return ("stages is %d; the %s family has 1"):format(v.stages, family.name)
    elseif not util.contains({ 1, 2, 4, 8 }, v.warps) then
      return ("warps is %d; it must be 1, 2, 4 or 8"):format(v.warps)
    elseif v.tile_q % v.warps ~= 0 or not util.contains(atom.warp_rows, v.tile_q // v.warps) then
      local rows = table.concat(atom.warp_rows, " or ")
      return ("tile.q is %d; each of %d warps must get %s queries"):format(v.tile_q, v.warps, rows)
    elseif v.tile_kv % kv_step(v) ~= 0 or v.tile_kv > 256 then
      return ("tile.kv is %d; it must be a multiple of %d, at most 256"):format(v.tile_kv, kv_step(v))
    elseif v.loader == "tma" and not atom.reads_tma_tiles then
      return ("loader 'tma' does not suit the %s family on %s"):format(family.name, v.target.name)
    elseif v.loader == "tma" and (v.gathers or v.walks_lists or v.is_narrow or v.slice_dim < v.v_head_dim) then
      return "loader 'tma' does not suit a cache, holes, a custom mask, a layout, narrow dtypes"
        .. " or a V head size over 256"
    end
    local tile = ("tile %dx%d"):format(v.tile_q, v.tile_kv)
    if shared_bytes(v) > v.target.shared_bytes then
      local message = "%s needs %d bytes of shared memory; %s has %d"
      return message:format(tile, shared_bytes(v), v.target.name, v.target.shared_bytes)
    elseif registers(v) > 255 then
      return ("%s needs %d registers a thread with %d warps; the limit is 255"):format(tile, registers(v), v.warps)
    end
    return cells.check(v, v.tile_q, v.tile_kv)
  end

  -- Returns the tiling for long sequences: the first that has registers to spare and keeps eight warps on an SM, or
  -- else the first with registers to spare, or else the smallest that fits.
  local function general_tiling(v, tilings)
    local margin = COMFORT_REGISTERS + (loads_arguments(v) and not v.is_narrow and ARGUMENT_REGISTERS or 0)
    local roomy, fitting, choice
    for _, tiling in ipairs(tilings) do
      choice = { tile_q = tiling[1], tile_kv = tiling[2], warps = tiling[3], stages = 1 }
      local tried = util.merge(v, choice, { loader = loader_of(v) })
      fitting = not family.check(tried) and choice or fitting
      if fitting == choice and registers(tried) + margin + v.feature_registers <= 255 then
        if ctas_by_memory(tried) * choice.warps >= 8 then
          return choice
        end
        roomy = roomy or choice
      end
    end
    return roomy or fitting or choice
  end

  -- Returns the default tilings for walking lists: one for every layout, and one for larger blocks if that is taller.
  local function list_tilings(v)
    local tilings = {}
    for i, tiling in ipairs(family.tilings(v)) do
      tilings[i] = { math.min(tiling[1], units.LEAST), math.min(tiling[2], units.LEAST), math.min(tiling[3], 4) }
    end
    local small, large = general_tiling(v, tilings), general_tiling(v, family.tilings(v))
    return { small, large.tile_q > units.LEAST and large or nil }
  end

  -- Returns the default tilings. A variant with few features also gets those for short sequences.
  function family.default(v)
    if v.walks_lists then
      return list_tilings(v)
    end
    local defaults = { general_tiling(v, family.tilings(v)) }
    local has_short = family.short_tilings and v.feature_registers < 20 and not v.is_narrow
    for _, tiling in ipairs(has_short and family.short_tilings(v) or {}) do
      local choice = { tile_q = tiling[1], tile_kv = tiling[2], warps = tiling[3], stages = 1 }
      local fits = not family.check(util.merge(v, choice, { loader = loader_of(v) }))
      local is_smaller = choice.tile_q < defaults[1].tile_q or choice.tile_kv < defaults[1].tile_kv
      defaults[#defaults + 1] = fits and is_smaller and choice or nil
    end
    return defaults
  end

  local function tilings_within(v, fewest_warps, shortest_block)
    local atom, tilings = family.atom(v), {}
    for _, loader in ipairs { default_loader(v), util.contains(v.target.features, "tma") and "tma" or nil } do
      for _, warps in ipairs { 1, 2, 4, 8 } do
        for _, rows in ipairs(warps >= fewest_warps and atom.warp_rows or {}) do
          for tile_kv = math.max(shortest_block, atom.kv_step), 128, atom.kv_step do
            local tiling = { tile_q = rows * warps, tile_kv = tile_kv, warps = warps, stages = 1, loader = loader }
            tilings[#tilings + 1] = not family.check(util.merge(v, tiling)) and tiling or nil
          end
        end
      end
    end
    return tilings
  end

  -- Returns the tuner's candidates. Few warps, short blocks and the classic softmax seldom win, so they are included
  -- only where the target's limits leave few other tilings.
  function family.candidates(v)
    local tilings
    for _, bounds in ipairs { { 4, 32 }, { 2, 32 }, { 1, 16 } } do
      tilings = tilings_within(v, bounds[1], bounds[2])
      if #tilings >= ENOUGH_CANDIDATES then
        return tilings
      end
    end
    for i = 1, #tilings do
      tilings[#tilings + 1] = util.merge(tilings[i], { softmax = "classic" })
    end
    return tilings
  end

  function family.complete(v)
    local default = family.default(v)[1]
    local warp_rows = default.tile_q // default.warps
    v.warps = v.warps or v.tile_q and math.max(v.tile_q // warp_rows, math.min(v.tile_q // 16, 4), 1) or default.warps
    v.tile_q = v.tile_q or v.warps * warp_rows
    v.tile_kv = v.tile_kv or default.tile_kv
    v.stages = v.stages or 1
    v.loader = loader_of(v)
    v.usual_loader = default_loader(v)
  end

  -- Returns the estimated cycles for one block. Small tiles and blocks spend more of their time on loads and barriers.
  -- `depth` is the sum of the channels of all the block's GEMMs.
  function family.block_cycles(v, warp_rows, block, depth)
    local area = (warp_rows + costs.overhead_rows) * (block + costs.overhead_rows)
    return 2 * v.warps * depth * area // family.atom(v).flops_per_cycle
  end

  local function imitation_notice(v)
    local of_scores, of_values = narrow_products(v)
    for _, format in ipairs { of_scores and v.k_format or {}, of_values and v.v_format or {} } do
      if v.target.imitates[format.instruction] then
        local message = "%s builds mma.sync on %s from %s products, so it gains nothing"
        return message:format(v.target.name, format.name, format.is_integer and "INT8" or "FP16")
      end
    end
  end

  -- Returns whether partly masked blocks get a loop of their own. On GPUs that overlap launches, the compiler spills
  -- the largest 16-bit tilings if they have both loops.
  local function peels_mixed(v)
    local is_largest = not v.is_narrow and registers(v) + 2 * COMFORT_REGISTERS > 255
    return not (is_largest and util.contains(v.target.features, "overlap"))
  end

  -- Returns whether full blocks are weighed blind (step_blind.cu.in). That takes a second buffer for K, which must cost
  -- the SM no CTA. The looking step is quicker in a CTA that has its SM to itself, and where rows are found one by one.
  local function may_try_blind(v, resident_ctas, bytes)
    local is_plain = is_lean(v) and family.atom(v).mma and v.loader == "cp_async" and v.softmax ~= "classic"
    return is_plain and resident_ctas > 1 and ctas_by_memory(v, bytes) >= resident_ctas or false
  end

  function family.derive(v)
    local atom, threads = family.atom(v), 32 * v.warps
    local roomy_registers = registers(v) + 2 * COMFORT_REGISTERS + v.feature_registers
    local by_registers = ctas_by_registers(v, roomy_registers)
    local resident_ctas = math.max(1, math.min(by_registers, ctas_by_memory(v), 512 // threads))
    local blind_bytes = shared_bytes(v) + tile_bytes(v.tile_kv, v.head_dim)
    local tries_blind = may_try_blind(v, resident_ctas, blind_bytes)
    local options = atom.options and atom.options(v, roomy_registers, tries_blind)
    return util.merge(division.derive(v, v.slice_dim), {
      packs_heads = division.is_possible(v) and v.loader ~= "tma", -- which loads Q as the queries of one head
      atom = { header = atom.header, type = atom.type("WARP_ROWS, TILE_KV, QK_COLUMNS, V_HEAD_DIM", options) },
      element = atom.element,
      gathers = v.gathers or v.walks_lists and not v.quantises, -- a short block's rows are found one by one
      headroom_log2 = v.half.precision_bits, -- more would need the softmax's correction for peaks
      tries_blind = tries_blind,
      peels_mixed = not tries_blind and peels_mixed(v),
      threads = threads,
      shared_bytes = tries_blind and blind_bytes or shared_bytes(v),
      resident_ctas = resident_ctas,
      block_cycles = family.block_cycles(v, v.tile_q // v.warps, v.tile_kv, v.head_dim + v.slice_dim),
      costs = costs.forward,
      tests_signs = false,
      notice = atom.notice or imitation_notice(v),
    })
  end

  return family
end
