-- This file decides the wgmma backward's tilings: which are possible, what follows from one, and which are the defaults
-- and the tuner's candidates. A CTA owns 16 rows for each warp, and walks tile.q queries or tile.kv keys at a time.
-- With a fused dQ it walks only queries, and tile.kv is the number of keys that it owns.
local cells = require "templates/features/custom_mask/cells"
local costs = require("templates/families/wgmma/costs").backward
local dtypes = require "specs/dtypes"
local shape = require "templates/families/wgmma/shape"
local sweeps = require "templates/backward/sweeps"
local tile_bytes = require "templates/core/tile_bytes"
local units = require "templates/features/block_sparse/units"
local util = require "generator/lua/util"

local family = {
  template = "families/wgmma/backward",
  tags = { "tile_q", "tile_kv", "stages", "warps" },
  needs = shape.needs,
}

local BOOKKEEPING_REGISTERS = 26

local FUSED_THREADS = { threads = 512, consumer_registers = 208, relay_registers = 64, producer_registers = 32 }

local function threads(v)
  return v.dq == "fused" and FUSED_THREADS or shape.threads(v, v.warps // 4)
end

local function register_limit(v)
  return threads(v).consumer_registers or 255
end

-- Returns the registers that a consumer thread needs: the gradients' accumulators, S or dP, and P or dS in 16 bits. S
-- and dP are live together, unless the 16-bit P that is made for dV also serves for dS.
local function registers(v, sweep)
  local holds_both = sweep.gives_qk and (not sweep.gives_v or not v.scores_are_additive or v.drops_weights)
  local quarters = holds_both and 5 or 3
  local channels = sweep.is_paired and math.max(v.head_dim, v.v_head_dim) or sweep.channels
  return channels // 2 + sweep.block * quarters // 4 + BOOKKEEPING_REGISTERS
end

-- Returns whether the MMAs themselves subtract the LSE and delta, which needs scores that are only scaled. folded.cuh
-- explains how.
local function folds(v)
  return v.dq == "fused" and v.scores_are_plain and not v.drops_weights
end

-- Returns whether spare registers hold the LSE, delta and part of the CTA's own rows. That pays with short blocks,
-- which read shared memory so often.
local function holds(v)
  return math.max(v.tile_q, v.tile_kv) <= 32 and v.warps == 8 and shape.is_lean(v)
end

-- Returns whether the consumers take turns at their exponentials. With narrow heads those last as long as the products,
-- and two consumers that fall into step leave the tensor cores idle.
local function takes_turns(v)
  return v.dq == "fused" or v.warps == 8 and v.head_dim + v.v_head_dim <= 160 and shape.is_lean(v)
end

-- Returns how many k16 steps of S take the CTA's own rows from registers.
local function held_steps(v, sweep)
  local spare = register_limit(v) - registers(v, sweep) - 4 - 2 * v.feature_registers
  local depth = sweep.is_paired and math.min(v.head_dim, v.v_head_dim) or v.head_dim -- a follower holds V
  return holds(v) and math.max(0, math.min(depth // 16, spare // 4)) or 0
end

local function tile_rows(v, sweep)
  return sweep.is_paired and 64 or 16 * v.warps
end

local function shared_bytes(v, sweep, stages, own_stages)
  local rows = tile_rows(v, sweep)
  local own = tile_bytes(rows, v.head_dim) + tile_bytes(sweep.gives_qk and rows or rows // 64, v.v_head_dim)
  local walked = tile_bytes(sweep.block, v.head_dim) + tile_bytes(sweep.block, v.v_head_dim)
  walked = walked + (folds(v) and 36 or 12) * sweep.block
  local relayed = sweep.adds_q and 2 * tile_bytes(v.tile_kv, sweep.block) + 32 or 0
  relayed = relayed + (sweep.is_paired and 128 * sweep.block + 16 or 0)
  return own_stages * own + stages * walked + relayed + shape.barrier_bytes(v)
end

-- Returns the variant's sweeps. Lists are made for tiles of 16 rows a warp, so a sweep that walks them is not paired.
local function sweeps_of(v)
  local may_pair = v.warps == 8 and v.dq ~= "fused" and not v.walks_lists
  return sweeps.list(v, function(sweep)
    return registers(v, sweep) <= register_limit(v)
  end, function(sweep)
    return shared_bytes(v, sweep, math.max(v.stages, 3), 1)
  end, may_pair and sweeps.paired(v) or nil)
end

-- Returns whether two CTAs that walk lists share an SM, so that one's products run beside the other's softmax.
local function pairs_lists(v)
  local pairs_all = v.walks_lists and v.warps == 4
  for _, sweep in ipairs(pairs_all and sweeps_of(v) or {}) do
    local has_registers = registers(v, sweep) + v.feature_registers <= shape.PAIRED.consumer_registers
    pairs_all = pairs_all and has_registers and shape.two_fit(v, shared_bytes(v, sweep, v.stages, 1))
  end
  return pairs_all
end

-- Sets a sweep's buffer counts and shared memory. `v.stages` is a minimum: spare shared memory goes to a third stage,
-- and then to a second buffer for the CTA's own rows.
local function set_buffers(v, sweep)
  for _, choice in ipairs { { math.max(v.stages, 3), 2 }, { math.max(v.stages, 3), 1 }, { v.stages, 1 } } do
    sweep.stages, sweep.own_stages = choice[1], choice[2]
    sweep.shared_bytes = shared_bytes(v, sweep, sweep.stages, sweep.own_stages)
    local lets_pair = sweep.resident == 1 or shape.two_fit(v, sweep.shared_bytes)
    if sweep.shared_bytes <= v.target.shared_bytes and lets_pair then
      return
    end
  end
end

local function check_fused(v)
  if v.warps ~= 8 or v.tile_kv ~= 128 or v.tile_q % 64 ~= 0 then
    return "dq 'fused' needs 8 warps, a tile.kv of 128, and a tile.q that is a multiple of 64"
  elseif #sweeps_of(v) > 1 then
    return "dq 'fused' needs registers for dK and dV at once"
  end
  return sweeps.check_fused(v)
end

function family.check(v)
  if v.loader ~= "tma" then
    return ("loader is '%s'; the wgmma family has only 'tma'"):format(v.loader)
  elseif not util.contains({ 4, 8, 12 }, v.warps) then
    return ("warps is %d; it must be 4, 8 or 12"):format(v.warps)
  elseif v.tile_q % 16 ~= 0 or v.tile_kv % 16 ~= 0 or math.max(v.tile_q, v.tile_kv) > 256 then
    return ("tile is %dx%d; each side must be a multiple of 16, at most 256"):format(v.tile_q, v.tile_kv)
  elseif v.stages < 2 or v.stages > 8 then
    return ("stages is %d; it must be from 2 to 8"):format(v.stages)
  elseif v.dq == "fused" and check_fused(v) then
    return check_fused(v)
  end
  local tile = ("tile %dx%d"):format(v.tile_q, v.tile_kv)
  for _, sweep in ipairs(sweeps_of(v)) do
    local least_bytes = shared_bytes(v, sweep, v.stages, 1)
    if least_bytes > v.target.shared_bytes then
      local message = "%s with %d stages needs %d bytes of shared memory; %s has %d"
      return message:format(tile, v.stages, least_bytes, v.target.name, v.target.shared_bytes)
    elseif registers(v, sweep) > register_limit(v) then
      local message = "%s needs %d registers a thread; %d warps can have %d each"
      return message:format(tile, registers(v, sweep), v.warps, register_limit(v))
    end
  end
  return cells.check(v, v.tile_q, v.tile_kv, 16 * v.warps)
end

-- Returns the default tiling without a fused dQ: the widest blocks that fit beside the features' registers.
local function swept_tiling(v)
  local widest, is_lean = math.max(v.head_dim, v.v_head_dim), shape.is_lean(v)
  local tile_q, tile_kv = 32, 32
  if widest <= 64 then
    tile_q, tile_kv = is_lean and 128 or 64, is_lean and 128 or 96
  elseif widest <= 128 then
    local lean_side = v.skips_blocks and 64 or 96 -- the edges of users' masks mostly lie at powers of two
    tile_q, tile_kv = is_lean and lean_side or 48, is_lean and lean_side or 64
  elseif widest <= 192 then
    tile_q, tile_kv = 64, 64
  end
  if v.feature_registers >= 30 and v.reads_score_tensor then -- each score's bias and its address are held too
    tile_q, tile_kv = widest <= 64 and 32 or 16, widest <= 128 and 48 or 16
  end
  return { tile_q = cells.fit(v, tile_q), tile_kv = cells.fit(v, tile_kv), stages = 2, warps = 8, dq = "swept" }
end

local function fused_tiling(v)
  local is_roomy = v.head_dim + v.v_head_dim <= 128 and shape.is_lean(v)
  return { tile_q = is_roomy and 128 or 64, tile_kv = 128, stages = 2, warps = 8, dq = "fused" }
end

function family.default(v)
  local fused = util.merge(v, fused_tiling(v), { loader = "tma" })
  local feature_room = shape.is_lean(v) and 0 or v.feature_registers + 10
  local fits = not family.check(fused) and registers(fused, sweeps_of(fused)[1]) + feature_room <= register_limit(fused)
  local defaults = { swept_tiling(v), fits and fused_tiling(v) or nil }
  if v.walks_lists then -- one tiling serves every layout, and one those with blocks of 128
    local tile_q, tile_kv = math.min(defaults[1].tile_q, units.LEAST), math.min(defaults[1].tile_kv, units.LEAST)
    return { util.merge(defaults[1], { tile_q = tile_q, tile_kv = tile_kv, warps = 4 }), defaults[#defaults] }
  end
  if v.feature_registers == 0 then -- for problems that leave SMs idle
    defaults[#defaults + 1] = { tile_q = 64, tile_kv = 64, stages = 2, warps = 4, dq = "swept" }
  end
  return defaults
end

-- Returns the tuner's candidates. The sweeps are timed together, so each side of the tile varies while the other stays
-- at its default, and then both vary at once.
function family.candidates(v)
  local default, tilings = swept_tiling(v), {}
  for tile_q = 64, 192, 64 do
    tilings[#tilings + 1] = util.merge(fused_tiling(v), { tile_q = tile_q })
  end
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
  for field, value in util.sorted_pairs(v.dq == "fused" and fused_tiling(v) or swept_tiling(v)) do
    v[field] = v[field] or value
  end
  v.loader, v.usual_loader = v.loader or "tma", "tma"
end

function family.derive(v)
  local consumers, list, widths = v.warps // 4, sweeps_of(v), { [v.head_dim] = true, [v.v_head_dim] = true }
  local most_bytes, sums = 0, sweeps.sum_layout(v)
  for _, sweep in ipairs(list) do
    sweep.tile, widths[sweep.block] = tile_rows(v, sweep), true
    sweep.resident = pairs_lists(v) and 2 or 1
    sweep.held_steps = held_steps(v, sweep)
    set_buffers(v, sweep)
    most_bytes = math.max(most_bytes, sweep.shared_bytes)
    local products = math.max(sweep.block, sweep.block // 2 + 32) * sweep.depth // (sweep.is_paired and 64 or 32)
    local relay = sweep.adds_q and costs.relay_halves_per_row * sweep.block // 2 or 0
    local in_turn = sweep.is_paired and 2 * products or products -- a follower waits for its leader
    local alone = in_turn + costs.gradient_per_row * sweep.block + costs.gradient_per_block
    sweep.block_cycles = math.max(consumers * products * costs.tensor_core_eighths // 8, alone // sweep.resident)
      + relay
  end
  if v.dq == "fused" then
    widths[math.min(sums.sum_dim, 64)] = true
  end
  local shapes = {}
  for i, width in ipairs(util.sorted_keys(widths)) do
    shapes[i] = { dtype = v.dtype, n = width }
  end
  if folds(v) and v.dtype.name ~= "bf16" then
    shapes[#shapes + 1] = { dtype = dtypes.bf16, n = v.tile_q }
  end
  return util.merge(pairs_lists(v) and shape.PAIRED or threads(v), sums, {
    costs = costs,
    adding_warps = 4, -- the warps that add to a fused dQ, each of which counts a tile as finished
    deals_in_runs = true, -- GQA tiles are ordered to share L2, as step.cuh describes
    folds = folds(v),
    stripe_queries = 32, -- the queries that a warp of prepare_heads takes at a time
    prepares_beside = not (v.skips_blocks or v.walks_lists), -- only the device knows how long those sweeps take
    has_pairs = list[1].is_paired or false,
    holds = holds(v),
    takes_turns = takes_turns(v),
    trims_blocks = shape.trims_blocks(v),
    sweeps = list,
    splits = sweeps.SPLITS,
    shared_bytes = most_bytes,
    shapes = shapes,
    element_type = v.dtype.cuda,
  })
end

return family
