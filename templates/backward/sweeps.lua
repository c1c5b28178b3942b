-- This module lists the launches of a backward, which are called sweeps. A sweep accumulates the gradients of the rows
-- that its CTAs own, which needs no atomics and little workspace, and is deterministic; the price is that each sweep
-- recomputes S and dP. A fused backward has no sweep for dQ.
local cells = require "templates/features/custom_mask/cells"
local targets = require "generator/lua/targets"
local units = require "templates/features/block_sparse/units"
local util = require "generator/lua/util"

local sweeps = {}

-- The sizes of a sweep's list of parts (parts.cuh), and of the launch that makes it (split.cuh). LIST_ROOM keeps what
-- follows a list aligned.
local MOST_TILES, MOST_SLOTS = 1024, 1024
local LIST_BYTES = 16 + 16 * (MOST_TILES + MOST_SLOTS) + 48 * (MOST_SLOTS // 2)
sweeps.SPLITS = {
  MOST_TILES = MOST_TILES,
  MOST_SLOTS = MOST_SLOTS,
  LIST_BYTES = LIST_BYTES,
  LIST_ROOM = util.rounder(256)(LIST_BYTES),
  SHARED_BYTES = 8 * MOST_TILES + 512,
}

local DQ = { name = "dq", type = "QuerySweep", of_keys = false, gives_qk = true, gives_v = false }
local DK_DV = { name = "dk_dv", type = "KeySweep", of_keys = true, gives_qk = true, gives_v = true }
local DK = { name = "dk", type = "KeySweep", of_keys = true, gives_qk = true, gives_v = false }
local DV = { name = "dv", type = "ValueSweep", of_keys = true, gives_qk = false, gives_v = true }

-- Returns the sweep with its sizes. `block` is the rows that it walks at a time: tile.q for a sweep of keys, and
-- tile.kv for one of queries. `channels` counts the channels of its accumulators, and `depth` those of all its GEMMs.
local function measure(sweep, v)
  local channels = (sweep.gives_qk and v.head_dim or 0) + (sweep.gives_v and v.v_head_dim or 0)
  local adds_q = v.dq == "fused" and sweep.gives_qk
  return util.merge(sweep, {
    block = sweep.of_keys and v.tile_q or v.tile_kv,
    channels = channels,
    depth = channels + v.head_dim + (sweep.gives_qk and v.v_head_dim or 0) + (adds_q and v.head_dim or 0),
    adds_q = adds_q,
  })
end

-- Returns a sweep of keys with blocks that are up to twice as long, or nothing if none of those fits.
local function lengthened(sweep, v, fits, bytes)
  for block = 2 * v.tile_q, v.tile_q + 16, -16 do
    local longer = util.merge(sweep, { block = block })
    local suits_masks = not cells.check(v, block) and units.are_least(v, block)
    if fits(longer) and bytes(longer) <= v.target.shared_bytes and suits_masks then
      return longer
    end
  end
end

-- Returns the sweep for dK and dV in which a leader has dV and a follower dK, or nothing if the features rule that out.
-- The follower finds dS from the leader's P, so a score must have no derivative and no weight may be dropped.
function sweeps.paired(v)
  return v.scores_are_additive and not v.drops_weights and util.merge(measure(DK_DV, v), { is_paired = true }) or nil
end

-- Returns a variant's sweeps. fits(sweep) says whether the registers hold a sweep's accumulators, and bytes(sweep) is
-- its least shared memory. dK and dV share a sweep if they fit, or else the family's `paired` one if it gives one. A
-- thread that has only one of S and dP has room for longer blocks.
function sweeps.list(v, fits, bytes, paired)
  local list
  if fits(measure(DK_DV, v)) then
    list = { measure(DK_DV, v) }
  elseif paired then
    list = { lengthened(paired, v, fits, bytes) or paired }
  else
    list = { measure(DK, v), lengthened(measure(DV, v), v, fits, bytes) or measure(DV, v) }
  end
  list[#list + 1] = v.dq ~= "fused" and measure(DQ, v) or nil
  return list
end

-- Returns why a problem's backward cannot be fused, or nothing.
function sweeps.check_fused(v)
  return (v.reads_score_tensor or v.is_custom) and "dq 'fused' does not suit a bias or a custom mask"
    or v.learns_inputs and "dq 'fused' does not suit a score function whose tensors have gradients"
    or nil
end

-- Returns the layout of a fused dQ's FP32 accumulator: its padded channels, and the floats that one atomic adds.
function sweeps.sum_layout(v)
  return { sum_dim = util.rounder(16)(v.head_dim), sum_run = targets.offer(v.target, "vector_atomics") and 4 or 1 }
end

return sweeps
