// The arithmetic that mma.sync and wgmma share. The tests spend much of their time here.
#pragma once

#include "include/instructions.h"

namespace emulator {

// The value of each of the 65,536 codes.
const float* values_of(Dtype dtype);

// Sums of the first `depth` products, in their order.
void multiply_16x8(const float (&a)[16][16], const float (&b)[16][8], int depth, float (&sums)[16][8]);

}  // namespace emulator
