// wgmma.mma_async m64nNk16: PTX ISA, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate".
// A warp's 16 rows depend on no other warp's registers, so each warp computes its own.
#include <cstring>

#include "machine.h"

namespace emulator {

namespace {

constexpr int K = 16, ROWS = 16, MAX_N = 256;

// A matrix descriptor. Only the swizzled layouts are known.
class SharedMatrix {
 public:
  SharedMatrix(u64 descriptor, Dtype dtype, bool transposed)
      : start(field(descriptor, 0)),
        leading(field(descriptor, 16)),
        stride(field(descriptor, 32)),
        width(256 >> (descriptor >> 62)),
        dtype(dtype),
        transposed(transposed) {
    if (descriptor >> 62 == 0 || (descriptor >> 49 & 7))
      fault("the matrix descriptor %llx is not emulated", descriptor);
  }

  // Reads the 8 adjacent elements that begin at (mn, k): along k, or along mn if the matrix is transposed.
  void read(u32 mn, u32 k, float (&values)[8]) const {
    const u32 line = transposed ? k : mn, along = 2 * (transposed ? mn : k);
    const u32 address = start + line / 8 * stride + line % 8 * width + along / width * leading + along % width;
    unsigned short bits[8];
    memcpy(bits, shared_bytes(*machine.thread->cta, swizzled(address, width), 16, 16), 16);
    for (int i = 0; i < 8; i++) values[i] = decode(dtype, bits[i]);
  }

 private:
  static u32 field(u64 descriptor, int at) { return static_cast<u32>(descriptor >> at & 0x3fff) << 4; }

  u32 start, leading, stride, width;
  Dtype dtype;
  bool transposed;
};

using Lanes = std::array<Product, LANES>;

void read_a(const Lanes& lanes, float (&a)[ROWS][K]) {
  const Product& first = lanes[0];
  if (first.a_registers) {
    for (int lane = 0; lane < LANES; lane++) {
      for (int i = 0; i < 8; i++) {
        const u32 bits = lanes[lane].a_registers[i / 2] >> i % 2 * 16 & 0xffff;
        a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] = decode(first.dtype, bits);
      }
    }
    return;
  }
  const SharedMatrix matrix(first.a_descriptor, first.dtype, false);
  const int first_row = thread_index() / LANES % 4 * ROWS;
  for (int chunk = 0; chunk < 2 * ROWS; chunk++) {
    float values[8];
    const int k = chunk % 2 * 8;
    matrix.read(first_row + chunk / 2, k, values);
    memcpy(&a[chunk / 2][k], values, sizeof values);
  }
}

void read_b(const Product& product, float (&b)[K][MAX_N]) {
  const SharedMatrix matrix(product.b_descriptor, product.dtype, product.b_transposed);
  for (int n = 0; n < product.n; n += product.b_transposed ? 8 : 1) {
    for (int k = 0; k < K; k += product.b_transposed ? 1 : 8) {
      float values[8];
      matrix.read(n, k, values);
      for (int i = 0; i < 8; i++) (product.b_transposed ? b[k][n + i] : b[k + i][n]) = values[i];
    }
  }
}

void multiply(const Lanes& lanes) {
  static float a[ROWS][K], b[K][MAX_N], sums[MAX_N];
  const int n = lanes[0].n;
  read_a(lanes, a);
  read_b(lanes[0], b);
  for (int row = 0; row < ROWS; row++) {
    std::fill_n(sums, n, 0.F);
    for (int k = 0; k < K; k++) {
      for (int column = 0; column < n; column++) sums[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < n; column++) {
      const Product& lane = lanes[row % 8 * 4 + column % 8 / 2];
      float& d = lane.d[column / 8 * 4 + row / 8 * 2 + column % 2];
      d = lane.adds ? d + sums[column] : sums[column];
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
  disperse();
}

}  // namespace emulator
