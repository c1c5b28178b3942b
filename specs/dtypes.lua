-- The dtypes that kernels take. `cuda` names the type in templates/ptx/math.cuh or templates/narrow/formats.cuh.
--
-- The softmax gives a row's reference score the weight 2^reference_log2, and may let other weights reach
-- 2^headroom_log2 times that. FP16's range sets its headroom. BF16's weights stay below 1, so that values as
-- large as BF16 allows still sum within FP32.
--
-- A dtype under 16 bits names the `instruction` that multiplies it, and may have a scale for each `block` of elements.
-- An integer dtype serves only Q and K, and has FP32 scales for tokens.
local dtypes = {
  bf16 = { cuda = "Bf16", ptx = "bf16", bits = 16, precision_bits = 8, reference_log2 = -32, headroom_log2 = 24 },
  fp16 = { cuda = "Fp16", ptx = "f16", bits = 16, precision_bits = 11, reference_log2 = 0, headroom_log2 = 15 },
  e4m3 = { cuda = "E4m3", ptx = "e4m3", bits = 8, instruction = "fp8" },
  e5m2 = { cuda = "E5m2", ptx = "e5m2", bits = 8, instruction = "fp8" },
  int8 = { cuda = "Int8", ptx = "s8", bits = 8, instruction = "int8", is_integer = true },
  int4 = { cuda = "Int4", ptx = "s4", bits = 4, instruction = "int4", is_integer = true },
  mxfp8 = { cuda = "Mxfp8", bits = 8, instruction = "block_scale", block = 32 },
  nvfp4 = { cuda = "Nvfp4", bits = 4, instruction = "block_scale", block = 16 },
}

for name, dtype in next, dtypes do
  dtype.name, dtype.is_narrow = name, dtype.bits < 16
end

return dtypes
