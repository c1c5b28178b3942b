// What mma.sync and wgmma share on the narrow dtypes.
#pragma once

#include "include/instructions.h"

namespace emulator {

// 8-bit dtypes fill half the depth.
using NarrowA = float[16][64];
using NarrowB = float[64][8];

inline bool is_narrow(Dtype dtype) { return dtype != Dtype::FP16 && dtype != Dtype::BF16; }

// The value of each code.
const float* narrow_values(Dtype dtype);

// Puts a lane's fragment of A in its place.
void unpack_narrow_a(Dtype dtype, const u32* registers, int lane, NarrowA& a);

// At a depth of 32. The sums of S8 are integers, in the bits of the floats.
void add_narrow_16x8(Dtype dtype, const NarrowA& a, const NarrowB& b, float (&sums)[16][8]);

}  // namespace emulator
