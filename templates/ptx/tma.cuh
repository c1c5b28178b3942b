// This file wraps the tensor memory accelerator (TMA), which asynchronously copies one box of a [batch, head, token,
// channel] tensor, or of a tensor with five axes.
#pragma once

#include "barrier.cuh"

struct alignas(128) TensorMap {
  u64 opaque[16];
};

// Returns true in one lane of a converged warp. With `lane == 0` instead, ptxas wraps each copy in a loop.
DEVICE bool elect_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
DEVICE void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void tma_prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 6
#error "kernels that use TMA need CUDA 12.6 or later; from earlier compilers they fault"
#endif

// Before CUDA 12.8 a load can name only the cluster's shared memory, of which the CTA's is part.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 8
#define LOAD_SPACE ".shared::cluster"
#else
#define LOAD_SPACE ".shared::cta"
#endif

// Elements outside the tensor read as 0, and still count towards the mbarrier's bytes.
DEVICE void tma_load(void* to, Barrier& full, const TensorMap& map, int channel, int token, int head, int batch) {
  asm volatile("cp.async.bulk.tensor.4d" LOAD_SPACE
               ".global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4, %5, %6}], [%1];" ::"r"(shared_address(to)),
               "r"(shared_address(&full)), "l"(&map), "r"(channel), "r"(token), "r"(head), "r"(batch)
               : "memory");
}

// As above. What `is_read_once` is the first to leave L2; the constants are createpolicy's for the whole of a copy.
DEVICE void tma_load(void* to, Barrier& full, const TensorMap& map, int channel, int token, int head, int batch,
                     bool is_read_once) {
  constexpr u64 EVICT_FIRST = 0x12f0000000000000, EVICT_NORMAL = 0x1000000000000000;
  asm volatile("cp.async.bulk.tensor.4d" LOAD_SPACE
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%2, {%3, %4, %5, %6}], [%1], %7;" ::"r"(
                   shared_address(to)),
               "r"(shared_address(&full)), "l"(&map), "r"(channel), "r"(token), "r"(head), "r"(batch),
               "l"(is_read_once ? EVICT_FIRST : EVICT_NORMAL)
               : "memory");
}

DEVICE void tma_load(void* to, Barrier& full, const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.tensor.5d" LOAD_SPACE
               ".global.mbarrier::complete_tx::bytes [%0], [%2, {%3, %4, %5, %6, %7}], "
               "[%1];" ::"r"(shared_address(to)),
               "r"(shared_address(&full)), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
}

// Copies contiguous memory, without a tensor map. `bytes` must be a multiple of 16.
DEVICE void bulk_load(void* to, Barrier& full, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk" LOAD_SPACE
               ".global.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];" ::"r"(shared_address(to)),
               "r"(shared_address(&full)), "l"(from), "r"(bytes)
               : "memory");
}

// Prefetches a box into L2.
DEVICE void tma_prefetch(const TensorMap& map, int channel, int token, int head, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(channel),
               "r"(token), "r"(head), "r"(batch));
}

DEVICE void tma_prefetch(const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
}

// Elements past the tensor's end are dropped. No coordinate may be negative.
DEVICE void tma_store(const void* from, const TensorMap& map, int channel, int token, int head, int batch) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(shared_address(from)),
      "l"(&map), "r"(channel), "r"(token), "r"(head), "r"(batch)
      : "memory");
}

DEVICE void tma_store(const void* from, const TensorMap& map, const int (&at)[5]) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::"r"(
                   shared_address(from)),
               "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
               : "memory");
}

// Returns once this thread's stores have read their shared memory.
DEVICE void tma_wait_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
