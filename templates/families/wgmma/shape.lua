-- The wgmma forward and backward share these rules: the shared memory for mbarriers, and how a CTA's registers are
-- divided between the producer and the consumers.
local util = require "generator/lua/util"

local shape = {}

-- Returns whether the features take so few registers that the largest tilings still fit.
function shape.is_lean(v)
  return v.feature_registers < 10
end

-- Returns the registers of a consumer thread and of a producer thread, given the number of consumer warpgroups. With
-- one consumer the table is empty, because no registers need to be redistributed. The producer gets more than its least
-- where a consumer that is comfortable with `wanted` can spare them.
function shape.registers(v, consumers, wanted)
  if v.unpacks_blocks then -- there is one more warpgroup
    return ({ {}, { consumer = 208, producer = 56, unpacker = 40 }, { consumer = 0 } })[consumers]
  end
  local surveys = v.skips_blocks and v.is_ragged and v.pass == "forward" -- its dealer evaluates a mask's bounds too
  local finds_much = v.gathers or v.is_ragged and wanted and wanted <= 224 or v.skips_blocks and v.pass == "backward"
  local looks_up_blocks = v.skips_blocks or v.walks_lists
  local spares_some = v.pass == "backward" or looks_up_blocks or wanted and wanted <= (v.is_ragged and 232 or 200)
  -- A producer that deals out a varlen batch with an FP8 V would spill in 24 registers.
  local deals_narrow = v.is_ragged and v.v_format.is_narrow
  local producer = surveys and 72 or finds_much and 56 or (spares_some or deals_narrow) and 40 or 24
  local two = { consumer = (504 - producer) // 2, producer = producer }
  local most_wanted = v.gathers and 156 or 152 -- some of the registers that lookups reserve are the producer's
  local three = v.is_ragged and wanted and wanted <= most_wanted and { consumer = 152, producer = 56 }
  return ({ {}, two, three or { consumer = 160, producer = 32 } })[consumers]
end

-- Two CTAs of one consumer each can share an SM. Their threads start with 128 registers, and then divide them so.
shape.PAIRED = { threads = 256, consumer_registers = 216, producer_registers = 40, unpacker_registers = false }

-- Returns whether an SM has the shared memory for two CTAs that take this much each.
function shape.two_fit(v, bytes)
  return 2 * (bytes + 1024) <= v.target.sm_shared_bytes
end

-- Returns whether TMA trims each block of K and V to its length, as tma/load_trimmed.cuh describes.
function shape.trims_blocks(v)
  return v.walks_lists and not (v.gathers or v.is_narrow)
end

-- Returns the instructions that the target must have.
function shape.needs()
  return { "wgmma", "tma" }
end

-- Returns the bytes of shared memory to reserve for the mbarriers, the work queue and the dealer.
function shape.barrier_bytes(v)
  if v.pass == "forward" then
    return 3072
  end
  return (v.is_ragged and 1536 or 1024) + ((v.skips_blocks or v.walks_lists) and 512 or 0)
end

-- Returns the largest N of a wgmma whose accumulator fits the registers that each of a CTA's threads starts with.
function shape.widest_product(threads)
  return threads > 384 and 192 or 256
end

-- Returns the distinct wgmma shapes for products of these widths, where values.cuh divides those that are too wide.
function shape.products(threads, dtype, widths)
  local is_used, shapes = {}, {}
  for _, n in ipairs(widths) do
    local divides = n > shape.widest_product(threads)
    is_used[divides and 128 or n], is_used[divides and n - 128 or n] = true, true
  end
  for i, n in ipairs(util.sorted_keys(is_used)) do
    shapes[i] = { dtype = dtype, n = n }
  end
  return shapes
end

function shape.threads(v, consumers, wanted)
  local registers = shape.registers(v, consumers, wanted)
  return {
    threads = 128 * (consumers + (v.unpacks_blocks and 2 or 1)),
    consumer_registers = registers.consumer or false,
    producer_registers = registers.producer or false,
    unpacker_registers = registers.unpacker or false,
  }
end

return shape
