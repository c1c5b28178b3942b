format 1
variant conversions
target sm_90a
match head_dim = 512

step conversions
  grid args.kv_len
  threads 256
  float* in = args.k.data
  u32* out = args.o.data
