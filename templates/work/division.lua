-- This module says how far a forward may divide its work: by packing query heads into a tile's rows (packing.cuh), and
-- by splitting a tile's keys among CTAs (cut.cuh).
local operands = require "templates/narrow/operands"
local util = require "generator/lua/util"

local division = {}

-- Returns whether the variant may do both. Quantised inputs keep scales and offsets for the queries of one head.
function division.is_possible(v)
  local of_scores, of_values = operands.narrow_products(v)
  return not (v.needs_plain_tiles or v.quantises or v.family.has_narrow_products and (of_scores or of_values))
end

-- Returns the values that the templates take, for a launch that computes this many channels of O.
function division.derive(v, channels)
  return {
    packs_heads = division.is_possible(v),
    splits_keys = division.is_possible(v),
    partial_bytes = util.rounder(128)(v.tile_q * (4 * channels + 8) + 48), -- sizeof(Partial) in forward/partial.cuh
  }
end

return division
