-- The smallest useful spec: what `./build.sh demo` generates, compiles and runs.
attention {
  target = "sm_90a", -- H100 and H200; `--target native` replaces it with the attached GPU
  dtype = "bf16",
  head_dim = 128,
  mask = { "none", "causal" }, -- a list means each of these
}
