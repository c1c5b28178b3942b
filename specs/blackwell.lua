-- Blackwell. The RTX 50 series (sm_120) multiplies with mma.sync. The data-centre parts and Thor get those kernels too,
-- and beside them the tcgen05 family's, which have never run on a GPU: `flashkiln tune` checks and selects them.
--
--   flashkiln build specs/blackwell.lua -o blackwell.fkb
attention { target = "sm_120", dtype = "bf16", head_dim = { 64, 128, 256 }, mask = { "none", "causal" } }
attention { target = "sm_120", dtype = "fp16", head_dim = { 64, 128 }, mask = "causal" }
attention { target = "sm_120", pass = "backward", dtype = "bf16", head_dim = { 64, 128 }, mask = "causal" }

-- One bundle can hold many targets, and each GPU takes its own kernels. `--target` builds all of this file for one.
attention {
  target = { "sm_100", "sm_103", "sm_110", "sm_121" },
  dtype = "bf16",
  head_dim = { 64, 128 },
  mask = "causal",
}

-- A block that names the family gets no other. These are its narrow dtypes, and a paged cache with varlen queries.
local function tcgen05(fields)
  fields.target, fields.family, fields.head_dim = "sm_100", "tcgen05", 128
  attention(fields)
end
tcgen05 { dtype = { "e4m3", "mxfp8", "nvfp4" }, mask = { "none", "causal" } }
tcgen05 { dtype = "bf16", mask = "causal", packed = true, cached = true }

-- These kernels load by TMA. `flashkiln bench` on this spec shows which loader is faster on your card.
attention { target = "sm_120", dtype = "bf16", head_dim = 128, mask = { "none", "causal" }, loader = "tma" }

-- The driver compiles this PTX target for any GPU from Ampere on that has no kernel of its own in the bundle.
attention { target = "compute_80", dtype = "bf16", head_dim = 128, mask = { "none", "causal" } }
