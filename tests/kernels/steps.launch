# Several steps, and two regions. The results are the first three values of the LSE.
format 1
variant steps
target sm_90a
match head_dim = 1032

let ctas = 2 * device.sm_count + 1
region numbers scratch = 4 * ctas
region counter zeroed = 4

step number
  grid ctas
  threads 32
  u32* numbers = numbers
  u32* counter = counter

step total
  threads 32
  u32* numbers = numbers
  u32* counter = counter
  float* results = args.lse.data
  u32 count = ctas

step mark
  when device.sm_count > 5
  threads 32
  u32* numbers = 0
  u32* counter = 0
  float* results = args.lse.data
  u32 count = device.sm_count
