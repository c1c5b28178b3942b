-- Four tilings that are not the defaults, among which selection.py has the runtime choose.
attention {
  target = "sm_90a",
  dtype = "bf16",
  head_dim = 128,
  mask = { "none", "causal" },
  tile = { { q = 64, kv = 128 }, { q = 128, kv = 64 }, { q = 128, kv = 160 }, { q = 192, kv = 80 } },
}
