// Elements whose dtype is known only when the kernel runs. The helpers are bound by memory, so the branch costs
// nothing.
#pragma once

#include "../contracts/soft_dtypes.cuh"

constexpr int FP16 = 1, BF16 = 2, FP32 = 3;  // fk_dtype

DEVICE float load_element(const void* data, int dtype, i64 index) {
  if (dtype == FP32) return static_cast<const float*>(data)[index];
  const u32 bits = static_cast<const u16*>(data)[index];
  return dtype == FP16 ? SoftFp16::unpack(bits, 0) : SoftBf16::unpack(bits, 0);
}

DEVICE void store_element(void* data, int dtype, i64 index, float x) {
  if (dtype == FP32) {
    static_cast<float*>(data)[index] = x;
  } else {
    static_cast<u16*>(data)[index] = static_cast<u16>(dtype == FP16 ? SoftFp16::pack(x, 0.f) : SoftBf16::pack(x, 0.f));
  }
}
