// The fragments and arithmetic that mma.sync and wgmma share on the narrow dtypes, which have 8 bits or fewer.
#pragma once

#include "include/instructions.h"

namespace emulator {

// The operands of one MMA, as floats. 4-bit dtypes fill k = 64, and 8-bit dtypes half of that.
using NarrowA = float[16][64];
using NarrowB = float[64][8];

inline bool is_narrow(Dtype dtype) { return dtype != Dtype::FP16 && dtype != Dtype::BF16; }

// Returns a table of the float value of each of the dtype's bit patterns.
const float* narrow_values(Dtype dtype);

// Puts a lane's fragment of A in its place.
void unpack_narrow_a(Dtype dtype, const u32* registers, int lane, NarrowA& a);

// Adds the product of A and B, with k = 32 or 64, to the accumulators. For S8 and S4 these
// are integers, in the floats' bits.
void add_narrow_16x8(Dtype dtype, const NarrowA& a, const NarrowB& b, float (&sums)[16][8]);

}  // namespace emulator
