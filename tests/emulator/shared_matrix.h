// A matrix in shared memory, as the descriptor of a wgmma or a tcgen05.mma gives it: PTX ISA, "Matrix Descriptors".
#pragma once

#include "machine.h"

namespace emulator {

// A matrix is stored in "lines": its rows or columns if it is K-major, and else its values of k. Without a swizzle,
// lines of 16 bytes lie in core matrices of 8 lines; that layout is emulated only for a K-major matrix.
class SharedLayout {
 public:
  SharedLayout(Cta& cta, u64 descriptor, bool transposed)
      : cta(cta),
        start(field(descriptor, 0)),
        leading(field(descriptor, 16)),
        stride(field(descriptor, 32)),
        width_log2(descriptor >> 62 ? 8 - (descriptor >> 62) : 4),
        width(1 << width_log2) {
    if ((descriptor >> 62 == 0 && transposed) || (descriptor >> 49 & 7))
      fault("the matrix descriptor %llx is not emulated", descriptor);
  }

  // Returns the 16 bytes of a line that begin `along` bytes into it.
  const char* chunk(u32 line, u32 along) const {
    const u32 address =
        start + line / 8 * stride + line % 8 * width + (along >> width_log2) * leading + (along & (width - 1));
    return shared_bytes(cta, swizzled(address, width), 16, 16);
  }

 private:
  static u32 field(u64 descriptor, int at) { return static_cast<u32>(descriptor >> at & 0x3fff) << 4; }

  Cta& cta;
  u32 start, leading, stride, width_log2, width;
};

}  // namespace emulator
