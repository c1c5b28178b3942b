// Emulates the narrow dtypes (8 bits or fewer), and mma.sync on them: PTX ISA, "Alternate Floating-Point Data Formats",
// "Matrix Fragments" for m8n8k16, m8n8k32, m16n8k32 and m16n8k64, and "Block Scaling".
#include "narrow.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "machine.h"
#include "matrix.h"

namespace emulator {

namespace {

using Codes = std::array<float, 256>;
using Quad = float __attribute__((vector_size(16)));
using IntegerQuad = int __attribute__((vector_size(16)));

Codes float_codes(int exponent_bits, int fraction_bits) {
  Codes values = {};
  const int count = 1 << (exponent_bits + fraction_bits), one = 1 << fraction_bits;
  for (int code = 0; code < count; code++) {
    const int field = code / one, exponent = std::max(field, 1) - ((1 << (exponent_bits - 1)) - 1);
    float size = std::ldexp(static_cast<float>(code % one + (field ? one : 0)), exponent - fraction_bits);
    if (exponent_bits == 4 && code == 0x7f) size = NAN;
    if (exponent_bits == 5 && field == 31) size = code % one ? NAN : INFINITY;
    values[code] = size, values[count + code] = -size;
  }
  return values;
}

Codes integer_codes(int count) {
  Codes values = {};
  for (int code = 0; code < count; code++) values[code] = static_cast<float>(2 * code < count ? code : code - count);
  return values;
}

bool is_integer(Dtype dtype) { return dtype == Dtype::S8 || dtype == Dtype::S4; }
int bits_of(Dtype dtype) { return dtype == Dtype::E2M1 || dtype == Dtype::S4 ? 4 : 8; }

// Element j of a register, counted from its low bits.
float element_of(Dtype dtype, u32 word, int j) {
  return narrow_values(dtype)[word >> j * bits_of(dtype) & ((1 << bits_of(dtype)) - 1)];
}

// Hopper's and Ada's FP8 units align every term to the largest, keep 13 bits after its first, and drop the rest.
Quad truncated_sum(const float* a, const NarrowB& b, int column, Quad start) {
  Quad terms[33] = {start};
  IntegerQuad largest = {};
  for (int k = 0; k < 32; k++) {
    memcpy(&terms[k + 1], &b[k][column], sizeof(Quad));
    terms[k + 1] *= a[k];
  }
  for (const Quad& term : terms) {
    const IntegerQuad exponent = reinterpret_cast<IntegerQuad>(term) & 0x7f800000;
    largest = exponent > largest ? exponent : largest;
  }
  const IntegerQuad least = IntegerQuad{} + (40 << 23);
  const Quad unit = reinterpret_cast<Quad>((largest > least ? largest : least) - (13 << 23)), inverse = 1 / unit;
  IntegerQuad units = {};
  Quad exact = {};
  for (const Quad& term : terms) units += __builtin_convertvector(term * inverse, IntegerQuad), exact += term;
  return largest == 0x7f800000 ? exact : __builtin_convertvector(units, Quad) * unit;
}

}  // namespace

const float* narrow_values(Dtype dtype) {
  static const Codes e4m3 = float_codes(4, 3), e5m2 = float_codes(5, 2), e2m1 = float_codes(2, 1);
  static const Codes s8 = integer_codes(256), s4 = integer_codes(16);
  if (is_integer(dtype)) return (dtype == Dtype::S8 ? s8 : s4).data();
  return (dtype == Dtype::E4M3 ? e4m3 : dtype == Dtype::E5M2 ? e5m2 : e2m1).data();
}

u32 encode_narrow(Dtype dtype, float value) {
  const u32 sign = 1U << (bits_of(dtype) - 1), last = dtype == Dtype::E4M3 ? 0x7e : dtype == Dtype::E5M2 ? 0x7b : 7;
  if (std::isnan(value)) return sign - 1;
  const float *const sizes = narrow_values(dtype), size = std::fabs(value);
  auto code = static_cast<u32>(std::lower_bound(sizes, sizes + last, size) - sizes);
  const float middle = code ? (sizes[code - 1] + sizes[code]) / 2 : 0;
  if (size < middle || (size == middle && code % 2)) code--;
  return code | (std::signbit(value) ? sign : 0);
}

float decode_narrow(Dtype dtype, u32 code) { return narrow_values(dtype)[code]; }

void unpack_narrow_a(Dtype dtype, const u32* registers, int lane, NarrowA& a) {
  const int count = 32 / bits_of(dtype);
  for (int r = 0; r < 4; r++) {
    for (int j = 0; j < count; j++) {
      a[lane / 4 + r % 2 * 8][(r / 2 * 4 + lane % 4) * count + j] = element_of(dtype, registers[r], j);
    }
  }
}

void add_narrow_16x8(Dtype dtype, const NarrowA& a, const NarrowB& b, float (&sums)[16][8]) {
  for (int row = 0; row < 16; row++) {
    for (int column = 0; column < 8; column += 4) {
      Quad sum = {};
      if (is_integer(dtype)) {
        IntegerQuad integers;
        memcpy(&integers, &sums[row][column], sizeof integers);
        for (int k = 0, depth = 256 / bits_of(dtype); k < depth; k++)
          sum += a[row][k] * Quad{b[k][column], b[k][column + 1], b[k][column + 2], b[k][column + 3]};
        sum = reinterpret_cast<Quad>(integers + __builtin_convertvector(sum, IntegerQuad));
      } else {
        memcpy(&sum, &sums[row][column], sizeof sum);
        sum = truncated_sum(a[row], b, column, sum);
      }
      memcpy(&sums[row][column], &sum, sizeof sum);
    }
  }
}

namespace {

// Row m of A has the scales of lane 4 (m % 8) + m / 8, and column n of B those of lane 4n + b_lane.
void add_scaled(const NarrowMma& mma, const NarrowA& a, const NarrowB& b, float (&sums)[16][8]) {
  const bool is_fp4 = mma.a_dtype == Dtype::E2M1;
  const int size = is_fp4 ? 16 : 32;
  if (mma.byte > (is_fp4 ? 0 : 3) || mma.b_lane > 3) fault("a block-scaled mma has a selector out of range");
  for (int block = 0; block < (is_fp4 ? 4 : 1); block++) {
    const auto scale = [&](u32 word) -> double {
      const int byte = static_cast<int>(word >> 8 * (mma.byte + block) & 0xff);
      return is_fp4 ? decode_narrow(Dtype::E4M3, byte & 0x7f) : byte == 0xff ? NAN : std::ldexp(1.0, byte - 127);
    };
    double of_columns[8];
    for (int n = 0; n < 8; n++) of_columns[n] = scale(operand_of<NarrowMma>(4 * n + mma.b_lane).b_scales);
    for (int m = 0; m < 16; m++) {
      const double of_row = scale(operand_of<NarrowMma>(m % 8 * 4 + m / 8).a_scales);
      float row[8] = {};
      for (int k = block * size; k < (block + 1) * size; k++) {
        for (int n = 0; n < 8; n++) row[n] += a[m][k] * b[k][n];
      }
      for (int n = 0; n < 8; n++) sums[m][n] += static_cast<float>(row[n] * of_row * of_columns[n]);
    }
  }
}

}  // namespace

void mma_narrow(const NarrowMma& mma) {
  NarrowMma own = mma;
  if (!gather("mma.m16n8k32", &own)) return;
  const int count = 32 / bits_of(mma.b_dtype);
  NarrowA a;
  NarrowB b;
  float sums[16][8];
  for (int lane = 0; lane < LANES; lane++) {
    const NarrowMma& operand = operand_of<NarrowMma>(lane);
    unpack_narrow_a(mma.a_dtype, operand.a, lane, a);
    for (int i = 0; i < 2 * count; i++) {
      b[(i / count * 4 + lane % 4) * count + i % count][lane / 4] =
          element_of(mma.b_dtype, operand.b[i / count], i % count);
    }
    for (int i = 0; i < 4; i++) sum_of(sums, lane, i) = operand.d[i];
  }
  mma.is_scaled ? add_scaled(mma, a, b, sums) : add_narrow_16x8(mma.a_dtype, a, b, sums);
  for (int lane = 0; lane < LANES; lane++) {
    for (int i = 0; i < 4; i++) operand_of<NarrowMma>(lane).d[i] = sum_of(sums, lane, i);
  }
  disperse();
}

// Lane 4g + t has the t-th word of row g of A and of column g of B, and accumulators 2t and 2t + 1 of row g.
void mma_m8n8(Dtype dtype, float* d, u32 a, u32 b) {
  struct Operand {
    float* d;
    u32 a, b;
  } own = {d, a, b};
  if (!gather("mma.m8n8", &own)) return;
  const int count = 32 / bits_of(dtype);
  for (int i = 0; i < 2 * LANES; i++) {
    int sum = 0;
    memcpy(&sum, &operand_of<Operand>(i / 2).d[i % 2], sizeof sum);
    for (int k = 0; k < 4 * count; k++) {
      sum += static_cast<int>(element_of(dtype, operand_of<Operand>(i / 8 * 4 + k / count).a, k % count) *
                              element_of(dtype, operand_of<Operand>(i % 8 * 4 + k / count).b, k % count));
    }
    memcpy(&operand_of<Operand>(i / 2).d[i % 2], &sum, sizeof sum);
  }
  disperse();
}

}  // namespace emulator
