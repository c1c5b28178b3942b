-- The dtypes that kernels take. `cuda` names the type in templates/ptx/math.cuh.
--
-- The softmax gives a row's reference score the weight 2^reference_log2, and may let other weights reach
-- 2^headroom_log2 times that. FP16's range sets its headroom. BF16's weights stay below 1, so that values as
-- large as BF16 allows still sum within FP32.
return {
  bf16 = { name = "bf16", cuda = "Bf16", ptx = "bf16", precision_bits = 8, reference_log2 = -32, headroom_log2 = 24 },
  fp16 = { name = "fp16", cuda = "Fp16", ptx = "f16", precision_bits = 11, reference_log2 = 0, headroom_log2 = 15 },
}
