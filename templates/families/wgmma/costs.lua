-- The constants of the wgmma family's cost estimates, in cycles of one SM unless a name says otherwise. They were
-- fitted to an H100. The estimates only rank the variants of one problem; docs/architecture.md says how to fit them.
return {
  forward = {
    tile = 900, -- for each tile, beside its blocks
    tile_per_consumer = 600,
    window_per_key = 12, -- for masking a tile's first and last blocks under a window, for each key in a block
    bytes_per_cycle = 14, -- that one SM reads from DRAM when all do
    reading_percent_per_consumer = 3, -- taller tiles have room for fewer parts, and so end less evenly
    join = 4000, -- for the launch that joins the parts of split tiles
    join_per_row = 40, -- and for storing and joining each row of a part, with 64 channels
    lookup_per_block = 30, -- where keys are looked up one by one
    paired_lookup_per_block = 200, -- and more where two CTAs on an SM do that
    unpacking_per_channel = 11, -- of a block of a wide FP8 cache
    tensor_core_percent = 104, -- the time of a block's products when consumers share the tensor cores, against the peak
    exponential_tenths_per_key = 48, -- the same for its exponentials, which share the special function units
    exponential_per_block = 52,
    softmax_per_key = 5, -- the softmax of a consumer that runs alone
    softmax_per_block = 200,
    contention_per_key = 3, -- what a consumer loses when others run beside it
    long_block_contention_per_key = 2,
  },
  backward = {
    tensor_core_eighths = 9, -- the time of a block's products when consumers share the tensor cores, against the peak
    gradient_per_row = 12, -- for P and dS of one walked row, in a consumer that runs alone
    gradient_per_block = 300,
    relay_halves_per_row = 13, -- for handing dS to the warpgroup that adds to a fused dQ
    tile_blocks = 2, -- a tile costs this many blocks more than it walks
    split_launches = 6000, -- for the launches that split tiles and join their parts
    join_bytes_per_cycle = 16, -- of FP32 partials, which one SM stores and later sums when all do
    split_eighths = 9, -- the time of split tiles, against their even share
    split_divisor = 12, -- a sweep is split only if that gains its even share divided by this
    preparing_bytes_per_cycle = 36, -- that one SM reads or writes when only a few do
    fused_launches = 6000, -- for the launches that clear and store a fused dQ's accumulators
    accumulator_tenths = { in_l2 = 4, in_dram = 11 }, -- and for each of their elements
    gqa_divisor = 7, -- tiles that are dealt in runs end less evenly, by the longest tile divided by this
  },
}
