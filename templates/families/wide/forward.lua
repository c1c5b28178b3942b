-- This file decides the wgmma family's schedule for "wide" heads, of over 256 channels. A CTA always has 64 rows, and
-- its block 64 keys.
local costs = require("templates/families/wgmma/costs").forward
local division = require "templates/work/division"
local shape = require "templates/families/wgmma/shape"
local tile_bytes = require "templates/core/tile_bytes"
local util = require "generator/lua/util"

local SIDE = 64

local family = { template = "families/wide/forward", tags = { "tile_q", "tile_kv", "stages" }, needs = shape.needs }

function family.covers(v)
  return v.is_wide
end

function family.declines(v)
  return v.v_head_dim < 128 and "family 'wgmma' needs a v_head_dim of at least 128 where head_dim is over 256" or nil
end

-- A tiling that names no family is meant for the next one, as existing specs expect.
function family.yields()
  return true
end

function family.needs_decode(v)
  return not division.is_possible(v)
end

-- Returns the channels of O that the leader accumulates. It has the scores too, so it takes the smaller half.
local function leader_dim(v)
  return math.max(v.v_head_dim // 128 * 64, util.rounder(64)(v.v_head_dim - 256))
end

-- Returns the slices in which a block is loaded and freed: the two of V, and then those of K.
local function slices(v)
  local function slice(name, tensor, channel, channels)
    local column = channel + (tensor == "k" and util.rounder(64)(v.v_head_dim) or 0)
    return { name = name, tensor = tensor, channel = channel, channels = channels, column = column }
  end
  local k_dim = v.head_dim - (v.shares_keys and v.v_head_dim or 0)
  local k_front = k_dim > 128 and k_dim // 128 * 64 or k_dim
  local found = {
    slice("VFront", "v", 0, leader_dim(v)),
    slice("VBack", "v", leader_dim(v), v.v_head_dim - leader_dim(v)),
  }
  found[3] = k_dim > 0 and slice("KFront", "k", 0, k_front) or nil
  found[4] = k_dim > k_front and slice("KBack", "k", k_front, k_dim - k_front) or nil
  return found
end

local function block_columns(v)
  return v.head_dim + (v.shares_keys and 0 or util.rounder(64)(v.v_head_dim))
end

local function shared_bytes(v)
  local relay = tile_bytes(SIDE, SIDE)
  return tile_bytes(SIDE, v.head_dim) + v.stages * tile_bytes(SIDE, block_columns(v)) + relay + shape.barrier_bytes(v)
end

local function most_stages(v)
  local spare = v.target.shared_bytes - shared_bytes(util.merge(v, { stages = 0 }))
  return math.max(1, math.min(spare // tile_bytes(SIDE, block_columns(v)), 3))
end

-- Returns whether a tile may have 128 rows, for a pair of CTAs that each unpack half of every block. Pairs gain nothing
-- on a 16-bit cache.
local function may_pair(v)
  return v.is_narrow and v.shares_keys and v.cached and division.is_possible(v) and not v.skips_blocks
end

function family.check(v)
  if v.loader ~= "tma" then
    return ("loader is '%s'; the wgmma family has only 'tma'"):format(v.loader)
  elseif v.tile_q ~= SIDE and not (v.tile_q == 2 * SIDE and may_pair(v)) or v.tile_kv ~= SIDE then
    local message = "tile is %dx%d; with heads of over 256 channels it must be 64x64%s"
    return message:format(v.tile_q, v.tile_kv, may_pair(v) and " or 128x64" or "")
  elseif v.warps ~= 8 then
    return ("warps is %d; with heads of over 256 channels it must be 8"):format(v.warps)
  elseif shared_bytes(v) > v.target.shared_bytes then
    local message = "stages is %d, which needs %d bytes of shared memory; %s has %d"
    return message:format(v.stages, shared_bytes(v), v.target.name, v.target.shared_bytes)
  elseif v.stages < 2 and v.shares_keys then
    return "stages is 1; a latent block is scored while the one before is still in use, so it needs 2"
  end
end

function family.default(v)
  local single = { tile_q = SIDE, tile_kv = SIDE, stages = most_stages(v) }
  return { single, may_pair(v) and util.merge(single, { tile_q = 2 * SIDE }) or nil }
end

family.candidates = family.default

function family.complete(v)
  v.tile_q, v.tile_kv, v.warps = v.tile_q or SIDE, v.tile_kv or SIDE, v.warps or 8
  v.stages = v.stages or most_stages(v)
  v.loader, v.usual_loader = v.loader or "tma", "tma"
end

-- Returns the registers of each warpgroup's threads. In a pair, an unpacker holds half as many codes.
local function registers(v)
  if not v.is_narrow then
    return { leader = 232, follower = 176, producer = 96 }
  elseif v.tile_q > SIDE then
    return { leader = 216, follower = 176, producer = 40, unpacker = 80 }
  end
  return { leader = 208, follower = 176, producer = 40, unpacker = 88 }
end

function family.derive(v)
  local all = slices(v)
  local threads = v.is_narrow and 512 or 384
  local cycles = 2 * (v.head_dim + v.v_head_dim) * costs.tensor_core_percent // 100 + costs.softmax_per_block
  local ctas = v.tile_q // SIDE
  local bytes = SIDE * block_columns(v) * v.k_format.bits // (8 * ctas)
  cycles = math.max(cycles, v.is_narrow and costs.unpacking_per_channel * block_columns(v) // ctas or 0)
  return util.merge(division.derive(v, v.v_head_dim), {
    slices = all,
    block_columns = block_columns(v),
    widest_product = shape.widest_product(threads),
    shapes = shape.products(threads, v.half, { SIDE, all[1].channels, all[2].channels }),
    threads = threads,
    registers = registers(v),
    by_pointer = { o = true, k = v.is_narrow, v = v.is_narrow },
    brings_bias = false,
    clusters = ctas > 1 and "paired" or not (v.is_ragged or v.gathers or v.has_lower or v.is_narrow or v.skips_blocks),
    shared_bytes = shared_bytes(v),
    resident_ctas = 1,
    block_cycles = { cycles, cycles, cycles },
    tile_cycles = costs.tile + 3 * costs.tile_per_consumer,
    masking_cycles = 0,
    reading_cycles = bytes // costs.bytes_per_cycle,
    join_cycles = costs.join + 4 * costs.join_per_row * SIDE * ctas,
  })
end

return family
