# The maps see 50 tokens of 72 channels, in rows of 128.
format 1
variant probes
target sm_90a
match head_dim = 1024

step probes
  grid 16
  threads 128
  shared 33792
  TensorMap from = args.q.data, 2, 128
    axis 72, 2, 64
    axis 50, 256, 64
    axis 1, 0, 1
    axis 1, 0, 1
  TensorMap to = args.o.data, 2, 128
    axis 72, 2, 64
    axis 50, 256, 64
    axis 1, 0, 1
    axis 1, 0, 1
  u16* in = args.q.data
  u32* out = args.o.data
