-- This file builds the backward of a family that uses the warp schedule, from its forward's atom. A CTA walks tile.q
-- queries or tile.kv keys at a time, and each of its warps owns as many rows as suit the sweep. With a fused dQ it
-- walks only queries, and tile.kv is the number of keys that it owns.
local cells = require "templates/features/custom_mask/cells"
local costs = require("templates/families/warp/costs").backward
local sweeps = require "templates/backward/sweeps"
local tile_bytes = require "templates/core/tile_bytes"
local units = require "templates/features/block_sparse/units"
local util = require "generator/lua/util"

local BOOKKEEPING_REGISTERS = 56

-- Each tiling is { tile_q, tile_kv, warps }, and the best is first.
local TILINGS = {
  { 64, 64, 4 },
  { 64, 32, 4 },
  { 32, 32, 4 },
  { 32, 32, 8 },
  { 16, 16, 4 },
  { 32, 32, 2 },
  { 16, 16, 2 },
  { 16, 16, 1 },
}

local FUSED_TILINGS = { { 32, 128, 4 }, { 64, 128, 8 }, { 32, 64, 4 }, { 32, 128, 8 }, { 64, 64, 8 }, { 32, 64, 8 } }

local function shared_bytes(v, sweep, warp_rows)
  local rows = warp_rows * v.warps
  local qk = tile_bytes(rows + sweep.block, v.head_dim)
  local vo = tile_bytes((sweep.gives_qk and rows or 1) + sweep.block, v.v_head_dim)
  return qk + vo + (v.dq == "fused" and tile_bytes(sweep.adds_q and rows or 1, sweep.block) or 0) + 12 * sweep.block
end

-- Returns the registers in which a thread holds its share of an incoming block, if the loader is "registers".
local function waiting_registers(v, block)
  return block * ((math.max(v.head_dim, v.v_head_dim) + 63) // 64) // v.warps
end

-- Returns whether an incoming block would take so many registers that it is stored to shared memory at once. Its loads
-- then do not overlap the MMAs.
local function is_eager(v)
  return v.loader == "registers" and waiting_registers(v, math.max(v.tile_q, v.dq == "fused" and 0 or v.tile_kv)) > 16
end

return function(forward)
  local family = {
    template = "families/warp/backward",
    tags = forward.tags,
    needs = forward.needs,
  }

  -- Returns the registers that a thread needs: the gradients' accumulators, S, dP and P, the atom's operands, and an
  -- incoming block.
  local function registers(v, sweep, warp_rows)
    local atom = forward.atom(v)
    local channels = sweep.gives_qk and atom.padded(v.head_dim) or 0
    channels = channels + (sweep.gives_v and atom.padded(v.v_head_dim) or 0)
    local scores = sweep.block * ((sweep.gives_qk and 2 or 1) + (sweep.gives_v and atom.weight_words or 0))
    local waiting = v.loader == "registers" and not is_eager(v) and waiting_registers(v, sweep.block) or 0
    local fragments = math.ceil(warp_rows * (channels + scores + atom.operand_words) / 32)
    local extra = sweep.adds_q and -12 or sweep.of_keys and 8 or 0 -- a fused step loads only while S and dP are dead
    return fragments + waiting + v.feature_registers + BOOKKEEPING_REGISTERS + extra
  end

  -- Returns the numbers of rows that a warp may own, the fewest first.
  local function row_choices(v)
    return v.dq == "fused" and { v.tile_kv // v.warps } or forward.atom(v).warp_rows
  end

  -- Returns the rows that a warp owns in a sweep. More rows read less shared memory for each MMA, but must leave room
  -- for eight warps on an SM.
  local function warp_rows_of(v, sweep)
    local choices = row_choices(v)
    for i = #choices, 2, -1 do
      local bytes = shared_bytes(v, sweep, choices[i])
      local is_small = bytes <= v.target.shared_bytes and 8 * (bytes + 1024) <= v.warps * v.target.sm_shared_bytes
      local suits_masks = not cells.check(v, choices[i] * v.warps) and units.are_least(v, choices[i] * v.warps)
      if is_small and suits_masks and registers(v, sweep, choices[i]) <= 255 then
        return choices[i]
      end
    end
    return choices[1]
  end

  -- Returns the sweep of a fused variant whose warps work in pairs (walker_paired.cu.in), or nothing if they cannot.
  local function paired_sweep(v)
    local rows, is_even = 2 * v.tile_kv // v.warps, v.tile_kv % 64 == 0 and v.tile_q <= 128
    local suits = v.dq == "fused" and v.loader == "cp_async" and v.warps == 8 and is_even
    local sweep = suits and util.contains(forward.atom(v).warp_rows, rows) and sweeps.paired(v)
    if not sweep then
      return nil
    end
    local function qk_and_vo(count)
      return tile_bytes(count, v.head_dim) + tile_bytes(count, v.v_head_dim)
    end
    local fragments = math.ceil(rows * (math.max(v.head_dim, v.v_head_dim) + v.tile_q) / 32)
    sweep.registers = fragments + v.feature_registers + BOOKKEEPING_REGISTERS
    local stage_bytes = qk_and_vo(v.tile_q) + tile_bytes(v.tile_kv, v.tile_q) + 12 * v.tile_q
    sweep.shared_bytes = qk_and_vo(v.tile_kv) + 2 * stage_bytes
    sweep.tile, sweep.resident = v.tile_kv, 1
    sweep.block_cycles = forward.block_cycles(v, rows, v.tile_q, sweep.depth) // 2
    return sweep.shared_bytes <= v.target.shared_bytes and sweep.registers <= 255 and sweep or nil
  end

  local function sweeps_of(v)
    if paired_sweep(v) then
      return { paired_sweep(v) }
    end
    local least_rows = row_choices(v)[1]
    local list = sweeps.list(v, function(sweep)
      local is_even = sweep.block % forward.atom(v).kv_step == 0 and sweep.block <= 32 * v.warps
      return registers(v, sweep, least_rows) <= 255 and is_even
    end, function(sweep)
      return shared_bytes(v, sweep, least_rows)
    end)
    for _, sweep in ipairs(list) do
      local rows = warp_rows_of(v, sweep)
      sweep.tile, sweep.registers = rows * v.warps, registers(v, sweep, rows)
      sweep.shared_bytes = shared_bytes(v, sweep, rows)
      sweep.resident = 8 // v.warps -- the CTAs that an SM's registers hold, however many each thread takes
      sweep.block_cycles = forward.block_cycles(v, rows, sweep.block, sweep.depth)
    end
    return list
  end

  local function check_fused(v)
    if not forward.atom(v).mma then
      return "dq 'fused' needs the tensor cores of Turing or later"
    elseif not paired_sweep(v) and not util.contains(forward.atom(v).warp_rows, v.tile_kv / v.warps) then
      return ("tile.kv is %d; with dq 'fused', each of %d warps must get 16 or 32 keys"):format(v.tile_kv, v.warps)
    end
    return sweeps.check_fused(v)
  end

  function family.check(v)
    local step = forward.atom(v).kv_step
    if v.stages ~= 1 then
      return ("stages is %d; the %s family has 1"):format(v.stages, family.name)
    elseif v.loader == "tma" then
      return ("loader 'tma' does not suit the %s family's backward"):format(family.name)
    elseif not util.contains({ 1, 2, 4, 8 }, v.warps) then
      return ("warps is %d; it must be 1, 2, 4 or 8"):format(v.warps)
    elseif v.tile_q % step ~= 0 or v.tile_kv % step ~= 0 or v.tile_q > 32 * v.warps or v.tile_kv > 256 then
      local message = "tile is %dx%d; its sides must be multiples of %d, at most %dx256"
      return message:format(v.tile_q, v.tile_kv, step, 32 * v.warps)
    elseif v.dq == "fused" and check_fused(v) then
      return check_fused(v)
    end
    local tile = ("tile %dx%d"):format(v.tile_q, v.tile_kv)
    for _, sweep in ipairs(sweeps_of(v)) do
      if sweep.shared_bytes > v.target.shared_bytes then
        local message = "%s needs %d bytes of shared memory; %s has %d"
        return message:format(tile, sweep.shared_bytes, v.target.name, v.target.shared_bytes)
      elseif sweep.registers - v.feature_registers > 255 + BOOKKEEPING_REGISTERS // 2 then
        return ("%s needs %d registers a thread with %d warps; the limit is 255"):format(tile, sweep.registers, v.warps)
      elseif cells.check(v, sweep.tile, sweep.block) then
        return cells.check(v, sweep.tile, sweep.block)
      end
    end
  end

  -- Returns the first tiling that fits with the fewest sweeps and is not short of registers. The second result is false
  -- if every tiling is refused or short of registers.
  local function best_tiling(v, dq)
    local best, least, choice = nil, math.huge, nil
    for _, tiling in ipairs(dq == "fused" and FUSED_TILINGS or TILINGS) do
      choice = { tile_q = tiling[1], tile_kv = tiling[2], warps = tiling[3], stages = 1, dq = dq }
      local tried = util.merge(v, choice, { loader = forward.loader_of(v) })
      local serves_all = dq == "fused" or units.are_least(v, forward.atom(v).warp_rows[1] * choice.warps)
      local penalty = serves_all and not family.check(tried) and 0
      for _, sweep in ipairs(penalty and sweeps_of(tried) or {}) do
        penalty = penalty + (is_eager(tried) and 1.4 or 1) + 10 * math.max(sweep.registers - 255, 0)
      end
      if penalty and penalty < least then
        best, least = choice, penalty
      end
    end
    return best or choice, least < 10
  end

  function family.default(v)
    local fused, is_roomy = best_tiling(v, "fused")
    return { (best_tiling(v, "swept")), is_roomy and fused or nil }
  end

  function family.candidates(v)
    local tilings, step = {}, forward.atom(v).kv_step
    for _, warps in ipairs { 2, 4, 8 } do
      for tile_q = step, 64, step do
        for tile_kv = 32, 96, 32 do
          tilings[#tilings + 1] = { tile_q = tile_q, tile_kv = tile_kv, warps = warps }
        end
        for _, tile_kv in ipairs { 16 * warps, 32 * warps, warps == 8 and 64 or nil } do
          tilings[#tilings + 1] = { tile_q = tile_q, tile_kv = tile_kv, warps = warps, dq = "fused" }
        end
      end
    end
    return tilings
  end

  function family.complete(v)
    for field, value in util.sorted_pairs((best_tiling(v, v.dq or "swept"))) do
      v[field] = v[field] or value
    end
    v.usual_loader = forward.default_loader(v)
    v.loader = v.loader or v.usual_loader
  end

  function family.derive(v)
    local atom, list, most_bytes = forward.atom(v), sweeps_of(v), 0
    for _, sweep in ipairs(list) do
      most_bytes = math.max(most_bytes, sweep.shared_bytes)
    end
    local is_crowded = v.loader == "registers" and not is_eager(v) and v.head_dim > 64
    local atom_type = atom.type("WARP_ROWS, BLOCK, CHANNELS, CHANNELS", {
      lane = is_crowded and "ShuffledLane",
      run_keys = list[1].is_paired and forward.loads_arguments(v) and 32, -- whose leader would otherwise spill
    })
    return util.merge(sweeps.sum_layout(v), {
      atom = { header = atom.header, mma = atom.mma, type = atom_type },
      is_crowded = is_crowded,
      element_type = atom.element.type,
      costs = costs,
      gathers = v.gathers or v.walks_lists, -- a short block's rows are found one by one
      adding_warps = v.warps,
      deals_in_runs = false,
      is_eager = is_eager(v),
      prepares_beside = false,
      has_pairs = list[1].is_paired or false,
      is_tight = forward.loads_arguments(v),
      threads = 32 * v.warps,
      sweeps = list,
      splits = sweeps.SPLITS,
      shared_bytes = most_bytes,
      notice = atom.notice,
    })
  end

  return family
end
