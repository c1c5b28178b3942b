-- What the wgmma passes share: the sizes of their buffers, and how a CTA's registers are dealt.
local shape = {}

-- Registers of a thread, by the number of consumer warpgroups. One consumer needs no redistribution.
shape.REGISTERS = { {}, { consumer = 240, producer = 24 }, { consumer = 160, producer = 32 } }

-- The features that the target must have.
function shape.needs()
  return { "wgmma", "tma" }
end

function shape.tile_bytes(rows, columns)
  return rows * 128 * ((columns + 63) // 64)
end

-- With the work queue.
function shape.barrier_bytes(v)
  return v.packed and 1536 or 1024
end

function shape.threads(consumers)
  return {
    threads = 128 * (1 + consumers),
    consumer_registers = shape.REGISTERS[consumers].consumer or false,
    producer_registers = shape.REGISTERS[consumers].producer or false,
  }
end

return shape
