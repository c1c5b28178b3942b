// This file wraps the tcgen05 instructions, which work on tensor memory: 128 lanes of 512 columns of 32 bits, whose
// addresses are lane << 16 | column. Warp w reaches only the 32 lanes from 32 (w % 4) on.
#pragma once

#include "barrier.cuh"

// A whole warp allocates the CTA's columns, whose address arrives in shared memory. The same warp must free them.
DEVICE void tensor_allocate(u32& slot, u32 columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(shared_address(&slot)),
               "r"(columns)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
}

DEVICE void tensor_free(u32 address, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address), "r"(columns) : "memory");
}

// These fences order a thread's tcgen05 instructions with its arrival at a barrier, and with its wait at one.
DEVICE void tensor_fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
DEVICE void tensor_fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

#define FOUR(mode, x, i) mode(x[i]), mode(x[i + 1]), mode(x[i + 2]), mode(x[i + 3])
#define SIXTEEN(mode, x, i) FOUR(mode, x, i), FOUR(mode, x, i + 4), FOUR(mode, x, i + 8), FOUR(mode, x, i + 12)

// A whole warp loads or stores with one address, and thread t takes adjacent columns of the warp's lane t. Both are
// asynchronous. A load has 32 columns.
DEVICE void tensor_load(u32 address, float* to) {
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x32.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, [%32];"
      : SIXTEEN("=f", to, 0), SIXTEEN("=f", to, 16)
      : "r"(address));
}

DEVICE void tensor_store(u32 address, const u32 (&words)[4]) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), FOUR("r", words, 0));
}

DEVICE void tensor_store(u32 address, const u32 (&words)[8]) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x8.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8};" ::"r"(address),
               FOUR("r", words, 0), FOUR("r", words, 4));
}

DEVICE void tensor_store(u32 address, const u32 (&words)[16]) {
  asm volatile(
      "tcgen05.st.sync.aligned.32x32b.x16.b32 [%0], {%1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16};" ::"r"(address),
      SIXTEEN("r", words, 0));
}

DEVICE void tensor_wait_loads() { asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory"); }
DEVICE void tensor_wait_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// Arrives once at the mbarrier when all the products that this thread has issued are complete.
DEVICE void tensor_commit(Barrier& barrier) {
  asm volatile(
      "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

enum class TensorKind { F16, FP8, MXFP8, NVFP4 };

// One thread starts D = A B, or D += A B if `adds`, over 32 bytes of depth. `b` is a shared memory descriptor. So is
// `a` if it is a u64; a u32 is an address in tensor memory. Only the block-scaled kinds read the scales.
template <TensorKind KIND, class A>
DEVICE void tensor_multiply(u32 d, A a, u64 b, u32 instruction, u32 a_scales, u32 b_scales, bool adds);

#define MULTIPLY(KIND, kind, scales, A, mode, a_text)                                                           \
  template <>                                                                                                   \
  DEVICE void tensor_multiply<TensorKind::KIND>(u32 d, A a, u64 b, u32 instruction, u32 a_scales, u32 b_scales, \
                                                bool adds) {                                                    \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %6, 0; tcgen05.mma.cta_group::1.kind::" kind " [%0], " a_text  \
                 ", %2, %3, " scales "p; }" ::"r"(d),                                                           \
                 mode(a), "l"(b), "r"(instruction), "r"(a_scales), "r"(b_scales), "r"(u32{adds})                \
                 : "memory");                                                                                   \
  }

#define MULTIPLY_BOTH_WAYS(KIND, kind, scales) \
  MULTIPLY(KIND, kind, scales, u64, "l", "%1") MULTIPLY(KIND, kind, scales, u32, "r", "[%1]")

MULTIPLY_BOTH_WAYS(F16, "f16", "")
MULTIPLY_BOTH_WAYS(FP8, "f8f6f4", "")
MULTIPLY_BOTH_WAYS(MXFP8, "mxf8f6f4.block_scale.scale_vec::1X", "[%4], [%5], ")
MULTIPLY_BOTH_WAYS(NVFP4, "mxf4nvf4.block_scale.scale_vec::4X", "[%4], [%5], ")
