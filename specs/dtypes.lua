-- The dtypes that kernels take. `cuda` names the type in templates/ptx/math.cuh.
--
-- The softmax gives a row's reference score the weight 2^reference_log2, and lets other weights reach
-- 2^headroom_log2 times that. Such a weight is rounded, unlike the reference's. The headroom is the dtype's
-- precision, so that a key which decides its row alone always becomes the reference, and O is then exactly its value.
-- BF16's weights stay far below 1, so that values as large as BF16 allows still sum within FP32.
return {
  bf16 = { name = "bf16", cuda = "Bf16", ptx = "bf16", reference_log2 = -32, headroom_log2 = 8 },
  fp16 = { name = "fp16", cuda = "Fp16", ptx = "f16", reference_log2 = 0, headroom_log2 = 11 },
}
