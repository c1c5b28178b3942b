// Emulates tcgen05.mma for one CTA, with 128 rows and FP32 accumulators: PTX ISA, "Instruction descriptor", "Data Path
// Layout Organization" and "Block Scaling for tcgen05.mma". test_tensor_memory.py holds this reading to Triton's.
#include <cmath>
#include <cstring>

#include "matrix.h"
#include "narrow.h"
#include "shared_matrix.h"

namespace emulator {

namespace {

constexpr u32 M = 128, STEP_BYTES = 32, WIDEST = 256, DEEPEST = 64;

using Quad = float __attribute__((vector_size(16)));

// The fields of an instruction descriptor for one operand.
struct Operand {
  Dtype dtype;
  bool transposed;
  u32 first_scale;  // the byte of a word of scales that serves the first block

  u32 bits() const { return dtype == Dtype::E2M1 ? 4 : is_narrow(dtype) ? 8 : 16; }
};

struct Shape {
  u32 n, k;
  Operand a, b;
  u32 block;  // the values of k that share a scale; or all of them, in a product without scales
  bool is_scaled;
};

Dtype dtype_of(TensorKind kind, u32 code) {
  if (code > 1 || (kind == TensorKind::NVFP4 && code != 1)) fault("the operand type %u is not emulated", code);
  if (kind == TensorKind::NVFP4) return Dtype::E2M1;
  if (kind == TensorKind::F16) return code ? Dtype::BF16 : Dtype::FP16;
  return code ? Dtype::E5M2 : Dtype::E4M3;
}

Shape shape_of(const TensorProduct& product) {
  const auto field = [&](int first, int bits) { return product.instruction >> first & ((1U << bits) - 1); };
  const TensorKind kind = product.kind;
  Shape shape = {};
  shape.is_scaled = kind == TensorKind::MXFP8 || kind == TensorKind::NVFP4;
  shape.a = {dtype_of(kind, field(7, 3)), field(15, 1) != 0, field(29, 2)};
  shape.b = {dtype_of(kind, field(10, 3)), field(16, 1) != 0, shape.is_scaled ? field(4, 2) : 0};
  shape.n = 8 * field(17, 6), shape.k = 8 * STEP_BYTES / shape.a.bits();
  shape.block = kind == TensorKind::NVFP4 ? 16 : shape.k;

  const bool is_dense_and_positive = !field(0, 4) && !field(6, 1) && !field(13, 2) && !field(31, 1);
  const bool has_its_types = field(23, 1) == (kind == TensorKind::MXFP8) && (shape.is_scaled || field(4, 2) == 1);
  const bool has_its_scales = kind == TensorKind::MXFP8 || (!shape.a.first_scale && !shape.b.first_scale);
  const bool may_transpose_b = kind != TensorKind::NVFP4 && (kind == TensorKind::F16 || shape.n % 16 == 0);
  if (!is_dense_and_positive || !has_its_types || !has_its_scales || 16 * field(24, 5) != M || shape.n - 1 >= WIDEST ||
      shape.a.transposed || (shape.b.transposed && !may_transpose_b)) {
    fault("the instruction descriptor %08x is not emulated", product.instruction);
  }
  return shape;
}

// Decodes 16 bytes into every `step`-th float of `values`. The first element has the lowest bits.
void decode_chunk(const Operand& operand, const void* chunk, float* values, size_t step) {
  const u32 bits = operand.bits(), mask = (1U << bits) - 1;
  const float* const decoded = bits == 16 ? values_of(operand.dtype) : narrow_values(operand.dtype);
  u32 words[4];
  memcpy(words, chunk, sizeof words);
  for (const u32 word : words) {
    for (u32 shift = 0; shift < 32; shift += bits, values += step) *values = decoded[word >> shift & mask];
  }
}

// Reads `count` rows of A or columns of B from shared memory, as values[k][row or column].
void read_shared(Cta& cta, u64 descriptor, const Operand& operand, u32 count, float (&values)[DEEPEST][WIDEST]) {
  if ((descriptor >> 46 & 7) != 1 || (descriptor >> 52 & 0x3ff))
    fault("the matrix descriptor %llx is not emulated", descriptor);
  const SharedLayout layout(cta, descriptor, operand.transposed);
  const u32 in_chunk = 128 / operand.bits();
  for (u32 i = 0; i < 2 * count; i++) {
    if (operand.transposed) {
      const u32 k = i % (2 * in_chunk), chunk = i / (2 * in_chunk);
      decode_chunk(operand, layout.chunk(k, 16 * chunk), &values[k][chunk * in_chunk], 1);
    } else {
      decode_chunk(operand, layout.chunk(i / 2, i % 2 * 16), &values[i % 2 * in_chunk][i / 2], WIDEST);
    }
  }
}

// In tensor memory, a row of A or D lies in the lane of its own number.
u32* row_at(Cta& cta, u32 address, u32 row, u32 count) {
  return cta.tensor_memory.words((address >> 16) + row, address & 0xffff, count);
}

void read_a(Cta& cta, const TensorProduct& product, const Operand& operand, float (&values)[DEEPEST][WIDEST]) {
  if (!product.a_is_in_tensor_memory) return read_shared(cta, product.a, operand, M, values);
  for (u32 row = 0; row < M; row++) {
    const u32* const words = row_at(cta, static_cast<u32>(product.a), row, STEP_BYTES / 4);
    decode_chunk(operand, words, &values[0][row], WIDEST);
    decode_chunk(operand, words + 4, &values[128 / operand.bits()][row], WIDEST);
  }
}

// Returns the scale of one block of a row of A or a column of B. Each quarter of tensor memory has a copy of it.
double scale_of(Cta& cta, u32 address, const Operand& operand, u32 index, u32 block) {
  const u32 lane = index % 32, column = index / 32, byte = operand.first_scale + block;
  const auto code_in = [&](u32 quarter) {
    return *row_at(cta, address + column, 32 * quarter + lane, 1) >> 8 * byte & 0xff;
  };
  const u32 code = code_in(0);
  if (code != code_in(1) || code != code_in(2) || code != code_in(3))
    fault("the four copies of a block scale in column %u differ", address + column);
  if (operand.dtype == Dtype::E2M1) return decode_narrow(Dtype::E4M3, code & 0x7f);
  return code == 0xff ? NAN : std::ldexp(1.0, static_cast<int>(code) - 127);
}

// Sums a[k][row] * b[k][n] over `depth` values of k. Sixteen columns at a time stay in the host's vector registers.
void multiply_row(const float (*a)[WIDEST], const float (*b)[WIDEST], u32 row, u32 width, u32 depth, float* sums) {
  for (u32 n = 0; n < width; n += 16) {
    Quad own[4] = {};
    for (u32 k = 0; k < depth; k++) {
      Quad factors[4];
      memcpy(factors, &b[k][n], sizeof factors);
      const float x = a[k][row];
      own[0] += x * factors[0], own[1] += x * factors[1], own[2] += x * factors[2], own[3] += x * factors[3];
    }
    memcpy(sums + n, own, sizeof own);
  }
}

void multiply(Cta& cta, const TensorProduct& product, const Shape& shape) {
  static float a[DEEPEST][WIDEST], b[DEEPEST][WIDEST];  // too large for a fiber's stack
  read_a(cta, product, shape.a, a);
  read_shared(cta, product.b, shape.b, shape.n, b);
  for (u32 k = 0, block = 0; k < shape.k; k += shape.block, block++) {
    double b_scales[WIDEST];
    for (u32 n = 0; shape.is_scaled && n < shape.n; n++)
      b_scales[n] = scale_of(cta, product.b_scales, shape.b, n, block);
    for (u32 row = 0; row < M; row++) {
      float sums[WIDEST], earlier[WIDEST];
      multiply_row(a + k, b + k, row, shape.n, shape.block, sums);
      if (shape.is_scaled) {
        const double a_scale = scale_of(cta, product.a_scales, shape.a, row, block);
        for (u32 n = 0; n < shape.n; n++) sums[n] = static_cast<float>(sums[n] * a_scale * b_scales[n]);
      }
      u32* const d = row_at(cta, product.d, row, shape.n);
      memcpy(earlier, d, shape.n * sizeof(float));
      for (u32 n = 0; (product.adds || block > 0) && n < shape.n; n++) sums[n] += earlier[n];
      memcpy(d, sums, shape.n * sizeof(float));
    }
  }
}

}  // namespace

void tensor_multiply(const TensorProduct& product) {
  check_fenced_after_sync("tcgen05.mma");
  if (machine.thread->tensor.needs_proxy_fence) fault("tcgen05.mma follows cp.async with no proxy fence between them");
  Cta& cta = *machine.thread->cta;
  const Shape shape = shape_of(product);
  if (machine.launch.completion == Completion::EARLY) return multiply(cta, product, shape);
  cta.tensor_memory.open_products.emplace_back([&cta, product, shape] { multiply(cta, product, shape); });
}

}  // namespace emulator
