// wgmma.mma_async m64nNk16 and m64nNk32: PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate".
// A warp's 16 rows depend on no other warp's registers, so each warp computes its own.
#include <cstring>

#include "matrix.h"
#include "narrow.h"
#include "shared_matrix.h"

namespace emulator {

namespace {

constexpr int K = 16, ROWS = 16;

class SharedMatrix : SharedLayout {
 public:
  SharedMatrix(u64 descriptor, Dtype dtype, bool transposed)
      : SharedLayout(*machine.thread->cta, descriptor, transposed),
        decoded(is_narrow(dtype) ? narrow_values(dtype) : values_of(dtype)),
        transposed(transposed) {}

  // Reads the 8 adjacent elements that begin at (mn, k): along k, or along mn if the matrix is transposed.
  void read(u32 mn, u32 k, float (&values)[8]) const {
    unsigned short bits[8];
    memcpy(bits, transposed ? chunk(k, 2 * mn) : chunk(mn, 2 * k), 16);
    for (int i = 0; i < 8; i++) values[i] = decoded[bits[i]];
  }

  // Reads the 32 bytes along k of a narrow matrix's row or column `mn`, into every `step`-th float of `values`.
  void read_narrow(u32 mn, float* values, size_t step) const {
    for (u32 first = 0; first < 32; first += 16) {
      const char* const codes = chunk(mn, first);
      for (u32 i = 0; i < 16; i++) values[(first + i) * step] = decoded[static_cast<unsigned char>(codes[i])];
    }
  }

 private:
  const float* decoded;
  bool transposed;
};

using Lanes = std::array<Product, LANES>;

void read_a(const Lanes& lanes, float (&a)[ROWS][K]) {
  const Product& first = lanes[0];
  if (first.a_registers) {
    const float* decoded = values_of(first.dtype);
    for (int lane = 0; lane < LANES; lane++) unpack_a(decoded, lanes[lane].a_registers, lane, K, a);
    return;
  }
  const SharedMatrix matrix(first.a_descriptor, first.dtype, first.a_transposed);
  const int first_row = thread_index() / LANES % 4 * ROWS;
  for (int chunk = 0; chunk < 2 * ROWS; chunk++) {
    float values[8];
    const int line = chunk / 2, along = chunk % 2 * 8;
    if (first.a_transposed) {
      matrix.read(first_row + along, line, values);
      for (int i = 0; i < 8; i++) a[along + i][line] = values[i];
    } else {
      matrix.read(first_row + line, along, values);
      memcpy(&a[line][along], values, sizeof values);
    }
  }
}

// Reads eight columns of B, starting at column n.
void read_b(const SharedMatrix& matrix, bool transposed, int n, float (&b)[K][8]) {
  if (transposed) {
    for (int k = 0; k < K; k++) matrix.read(n, k, b[k]);
    return;
  }
  for (int chunk = 0; chunk < 16; chunk++) {
    float values[8];
    const int column = chunk / 2, k = chunk % 2 * 8;
    matrix.read(n + column, k, values);
    for (int i = 0; i < 8; i++) b[k + i][column] = values[i];
  }
}

void multiply_narrow(const Lanes& lanes) {
  const Product& first = lanes[0];
  const SharedMatrix matrix(first.b_descriptor, first.dtype, false);
  NarrowA a;
  NarrowB b;
  for (int i = 0; i < (first.a_registers ? LANES : ROWS); i++) {
    if (first.a_registers) {
      unpack_narrow_a(Dtype::E4M3, lanes[i].a_registers, i, a);
    } else {
      SharedMatrix(first.a_descriptor, first.dtype, false).read_narrow(thread_index() / LANES % 4 * ROWS + i, a[i], 1);
    }
  }
  for (int n = 0; n < first.n; n += 8) {
    float sums[ROWS][8] = {};
    for (int column = 0; column < 8; column++) matrix.read_narrow(n + column, &b[0][0] + column, 8);
    for (int i = 0; first.adds && i < 4 * LANES; i++) sum_of(sums, i / 4, i % 4) = lanes[i / 4].d[n / 2 + i % 4];
    add_narrow_16x8(first.dtype, a, b, sums);
    for (int i = 0; i < 4 * LANES; i++) lanes[i / 4].d[n / 2 + i % 4] = sum_of(sums, i / 4, i % 4);
  }
}

void multiply(const Lanes& lanes) {
  const Product& first = lanes[0];
  if (is_narrow(first.dtype)) return multiply_narrow(lanes);
  const SharedMatrix matrix(first.b_descriptor, first.dtype, first.b_transposed);
  float a[ROWS][K], b[K][8], sums[ROWS][8];
  read_a(lanes, a);
  for (int n = 0; n < first.n; n += 8) {
    read_b(matrix, first.b_transposed, n, b);
    multiply_16x8(a, b, K, sums);
    for (int lane = 0; lane < LANES; lane++) {
      float* d = lanes[lane].d + n / 2;
      for (int i = 0; i < 4; i++) {
        const float sum = sum_of(sums, lane, i);
        d[i] = lanes[lane].adds ? d[i] + sum : sum;
      }
    }
  }
}

}  // namespace

void wgmma(const Product& product) {
  Product own = product;
  if (!gather("wgmma", &own)) return;
  Warp& warp = *machine.thread->warp;
  if (!warp.wgmma_fenced) fault("a wgmma has no wgmma.fence between it and the last wait");
  Lanes lanes;
  for (int lane = 0; lane < LANES; lane++) {
    lanes[lane] = operand_of<Product>(lane);
    if (lanes[lane].a_descriptor != own.a_descriptor || lanes[lane].b_descriptor != own.b_descriptor) {
      fault("the lanes of a wgmma give different descriptors");
    }
  }
  if (machine.launch.completion == Completion::EARLY) {
    multiply(lanes);
  } else {
    warp.open_products.emplace_back([lanes] { multiply(lanes); });
  }
  disperse();
}

void wgmma_fence() {
  if (!gather("wgmma.fence", nullptr)) return;
  machine.thread->warp->wgmma_fenced = true;
  disperse();
}

void wgmma_commit() {
  if (!gather("wgmma.commit_group", nullptr)) return;
  Warp& warp = *machine.thread->warp;
  warp.committed_products.emplace_back().swap(warp.open_products);
  disperse();
}

void wgmma_wait(int pending) {
  if (!gather("wgmma.wait_group", nullptr)) return;
  Warp& warp = *machine.thread->warp;
  for (auto& groups = warp.committed_products; static_cast<int>(groups.size()) > pending; groups.pop_front()) {
    for (const auto& complete : groups.front()) complete();
  }
  warp.wgmma_fenced = false;
  warp.forget_reads();
  disperse();
}

}  // namespace emulator
