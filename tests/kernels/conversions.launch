format 1
variant conversions
target sm_90a
match head_dim = 2048

step conversions
  grid 4 * args.kv_len
  threads 256
  float* in = args.k.data
  u32* out = args.o.data
