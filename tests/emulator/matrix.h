// The fragments and arithmetic that mma.sync and wgmma share. The tests spend much of their time here.
#pragma once

#include "include/instructions.h"

namespace emulator {

// The value of each of the 65,536 codes.
const float* values_of(Dtype dtype);

inline float element(const float* values, const u32* registers, int i) {
  return values[registers[i / 2] >> i % 2 * 16 & 0xffff];
}

// Puts a lane's fragment of A, which has 16 rows and `depth` columns, in its place.
inline void unpack_a(const float* values, const u32* registers, int lane, int depth, float (&a)[16][16]) {
  for (int half = 0; half < depth / 8; half++) {
    for (int i = 0; i < 4; i++) {
      a[lane / 4 + i / 2 * 8][8 * half + lane % 4 * 2 + i % 2] = element(values, registers + 2 * half, i);
    }
  }
}

// One of a lane's four.
inline float& sum_of(float (&sums)[16][8], int lane, int i) { return sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]; }

// Sums of the first `depth` products, in their order.
void multiply_16x8(const float (&a)[16][16], const float (&b)[16][8], int depth, float (&sums)[16][8]);

}  // namespace emulator
