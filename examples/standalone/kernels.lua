-- One kernel for the forward and one for the backward, for the A100 and for the H100.
attention {
  target = { "sm_80", "sm_90a" },
  pass = { "forward", "backward" },
  dtype = "bf16",
  head_dim = 64,
  mask = "causal",
  tile = { q = 64, kv = 64 },
}
