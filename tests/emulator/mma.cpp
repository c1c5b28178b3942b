// mma.sync with FP32 sums: PTX ISA, "Matrix Fragments" for m8n8k4, m16n8k8 and m16n8k16.
#include "machine.h"

namespace emulator {

namespace {

struct Operand {
  float* d;
  const u32 *a, *b;
};

float element(Dtype dtype, const u32* registers, int i) {
  return decode(dtype, registers[i / 2] >> i % 2 * 16 & 0xffff);
}

}  // namespace

void mma_m16n8(Dtype dtype, int depth, float* d, const u32* a, const u32* b) {
  Operand own = {d, a, b};
  if (!gather("mma.m16n8", &own)) return;
  float left[16][16], right[16][8];
  for (int lane = 0; lane < LANES; lane++) {
    const Operand& operand = operand_of<Operand>(lane);
    const int group = lane / 4, pair = lane % 4 * 2;
    for (int i = 0; i < depth / 2; i++)
      left[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = element(dtype, operand.a, i);
    for (int i = 0; i < depth / 4; i++) right[pair + i % 2 + i / 2 * 8][group] = element(dtype, operand.b, i);
  }
  for (int row = 0; row < 16; row++) {
    float sums[8] = {};
    for (int k = 0; k < depth; k++) {
      for (int column = 0; column < 8; column++) sums[column] += left[row][k] * right[k][column];
    }
    for (int column = 0; column < 8; column++)
      operand_of<Operand>(row % 8 * 4 + column / 2).d[row / 8 * 2 + column % 2] += sums[column];
  }
  disperse();
}

void mma_m8n8k4(float* d, const u32* a, const u32* b, bool b_by_rows) {
  Operand own = {d, a, b};
  if (!gather("mma.m8n8k4", &own)) return;
  float left[4][8][4], right[4][4][8];
  for (int lane = 0; lane < LANES; lane++) {
    const Operand& operand = operand_of<Operand>(lane);
    const int product = lane / 4 % 4, place = lane % 4, high = lane / 16 * 4;
    for (int i = 0; i < 4; i++) {
      left[product][place + high][i] = element(Dtype::FP16, operand.a, i);
      (b_by_rows ? right[product][place][i + high] : right[product][i][place + high]) =
          element(Dtype::FP16, operand.b, i);
    }
  }
  for (int lane = 0; lane < LANES; lane++) {
    for (int i = 0; i < 8; i++) {
      const int product = lane / 4 % 4, row = (lane & 1) + (i & 2) + lane / 16 * 4,
                column = (i & 4) + (lane & 2) + (i & 1);
      float sum = 0;
      for (int k = 0; k < 4; k++) sum += left[product][row][k] * right[product][k][column];
      operand_of<Operand>(lane).d[i] += sum;
    }
  }
  disperse();
}

}  // namespace emulator
