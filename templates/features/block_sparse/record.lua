-- The record of block-sparse attention, for the list in templates/features.lua. lists.cuh describes the feature.

-- What block_end reads. The launches that make the lists take these too.
local LENGTHS = {
  "int* block_lengths = args.block_lengths",
  "i64 block_lengths_pitch = args.block_lengths_stride",
  ("u64 block_reciprocal = %d / key_side + 1"):format(1 << 62),
  "u32 block_keys = key_side",
  "u32 last_block = key_blocks - 1",
}

return {
  name = "block_sparse",
  lacked_by = { "decode" },
  check = function(v)
    local other = v.is_custom and "a custom mask" or v.packed and "packed" or v.cached and "cached"
    other = other or v.mask == "window" and "a window; put the window into the layout"
    return other and ("block_sparse is not supported with %s"):format(other)
  end,
  registers = 4,
  properties = function(v)
    -- TMA can trim a block of 16-bit keys to its length. The loaders of other keys find each one's row.
    return { walks_lists = true, needs_plain_tiles = true, gathers = v.is_narrow or v.is_wide }
  end,
  headers = "features/block_sparse/short_block.cuh",
  filter = function(v)
    return ("ShortBlock<Where, /*LOOKS_LATE=*/%s>"):format(v.pass == "forward")
  end,
  may_read = function(v)
    -- A tile never meets a block that no row keeps, but the quantiser would.
    return { "(key < keys_end(args, work, key))", v.quantises and "is_kept(args, work, key)" or nil }
  end,
  arguments = {
    "u32* lists = lists",
    "u32* entries = entries",
    "u32 list_heads = layout_heads",
    "u32 plane_heads = plane_heads",
    "u32 query_units = query_units",
    "u32 key_units = key_units",
    "u32 row_lists = row_lists",
    "u32 column_heads = column_heads",
    "u32 column_kv_heads = kv_heads / column_heads",
    table.unpack(LENGTHS),
  },
  listing_arguments = LENGTHS,
}
