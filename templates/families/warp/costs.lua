-- The constants of the cost estimates of the warp and fma families, and of decode, in cycles of one SM unless a name
-- says otherwise. They have met no GPU but an H100; a target's `flops_per_cycle` carries them to others. The estimates
-- only rank the variants of one problem; docs/architecture.md says how to fit them.
return {
  tensor_core_thirds = 2, -- the share of the target's peak that mma.sync reaches
  fma_flops_per_cycle = 128,
  overhead_rows = 16, -- loads and barriers cost a warp as much as this many more rows and columns in a block
  forward = {
    tile = 1200, -- for each tile, beside its blocks
    tile_block_quarters = 7, -- and for loading its Q and storing its O, against one of its blocks
    join = 12000, -- for storing the parts of split tiles, and the launch that joins them
    lone_cta_halves = 3, -- how much longer a block takes in a CTA that has its SM to itself
  },
  backward = {
    tile_blocks = 2,
    split_launches = 6000, -- for the launches that split tiles and join their parts
    join_bytes_per_cycle = 16, -- of FP32 partials, which one SM stores and later sums when all do
    split_eighths = 9, -- the time of split tiles, against their even share
    split_divisor = 12, -- a sweep is split only if that gains its even share divided by this
    fused_launches = 6000, -- for the launches that clear and store a fused dQ's accumulators
    accumulator_tenths = { in_l2 = 4, in_dram = 11 }, -- and for each of their elements
    gqa_divisor = 4, -- when a group's accumulators overflow L2, the sweep slows by its time divided by this
  },
  decode = {
    bytes_per_cycle = 14, -- that one SM reads from DRAM when all do
    piece = 4000, -- for starting a piece and joining its result, while the SM's other CTAs go on
    percent_per_resident = 2, -- more CTAs on an SM leave more partial results
  },
}
