// This file wraps loads, stores, prefetches and cp.async. Most of them move a Chunk, which is 16 bytes.
#pragma once

#include "base.cuh"

// Loads through the read-only cache are outside the memory model, so ptxas may move them across griddepcontrol.wait.
// GPUs with programmatic dependent launch therefore use ordinary loads.
#if __CUDA_ARCH__ >= 900
#define LOAD_INPUT "ld.global"
#else
#define LOAD_INPUT "ld.global.nc"
#endif

struct alignas(16) Chunk {
  u32 word[4];
};

// Returns the same pointer, but hides from the compiler how it was made. The compiler then keeps this one pointer,
// instead of hoisting a pointer for every chunk out of a loop.
DEVICE const u16* opaque(const u16* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

DEVICE u32 opaque(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

DEVICE Chunk load_global(const void* from) {
  Chunk c;
  asm volatile(LOAD_INPUT ".v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3])
               : "l"(from));
  return c;
}

// Stores a result that this launch will not read, and lets L2 evict it first.
DEVICE void store_streaming(void* to, const Chunk& c) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(c.word[0]), "r"(c.word[1]), "r"(c.word[2]),
               "r"(c.word[3])
               : "memory");
}

DEVICE void prefetch(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }
DEVICE void prefetch_to_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEVICE int load_global_if(const int* from, bool reads, int otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p " LOAD_INPUT ".s32 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(from), "r"(u32{reads}));
  return otherwise;
}

// This overload and the next three return 0 if `reads` is false.
DEVICE float load_global_if(const float* from, bool reads) {
  return __int_as_float(load_global_if(reinterpret_cast<const int*>(from), reads, 0));
}

DEVICE u16 load_global_if(const u16* from, bool reads) {
  u16 half = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p " LOAD_INPUT ".u16 %0, [%1]; }"
               : "+h"(half)
               : "l"(from), "r"(u32{reads}));
  return half;
}

DEVICE u64 load_global_if(const u64* from, bool reads) {
  u64 bytes = 0;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p " LOAD_INPUT ".u64 %0, [%1]; }"
               : "+l"(bytes)
               : "l"(from), "r"(u32{reads}));
  return bytes;
}

DEVICE Chunk load_global_if(const Chunk* from, bool reads) {
  Chunk c = {};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p " LOAD_INPUT ".v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(c.word[0]), "+r"(c.word[1]), "+r"(c.word[2]), "+r"(c.word[3])
               : "l"(from), "r"(u32{reads}));
  return c;
}

// This vector atomic exists from Hopper on.
DEVICE void add_four_atomically(float* sums, float a, float b, float c, float d) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(a), "f"(b), "f"(c), "f"(d));
}

// A pointer that has passed through a shuffle might point to shared memory, for all that the compiler knows. It would
// then keep each later load from shared memory behind the store.
DEVICE void store_global(void* to, const Chunk& chunk) {
  __builtin_assume(__isGlobal(to));
  *static_cast<Chunk*>(to) = chunk;
}

DEVICE void store_global(float* to, float low, float high) { *reinterpret_cast<float2*>(to) = {low, high}; }
DEVICE void store_global(u16* to, u32 pair) { *reinterpret_cast<u32*>(to) = pair; }
DEVICE void store_global(u64* to, u64 bytes) { *to = bytes; }
DEVICE Chunk load_shared(const void* from) { return *static_cast<const Chunk*>(from); }
DEVICE void store_shared(void* to, const Chunk& chunk) { *static_cast<Chunk*>(to) = chunk; }

DEVICE void store_shared(void* to, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(shared_address(to)), "r"(word) : "memory");
}

// Copies a chunk from global to shared memory. If `reads` is false, it writes zeros and reads nothing.
DEVICE void copy_async(void* to, const void* from, bool reads) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(u32{reads})
               : "memory");
}

// Returns once this thread's copies are complete.
DEVICE void wait_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Copies may instead be committed in groups. wait_earlier_copies leaves only the latest group in flight.
DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
DEVICE void wait_earlier_copies() { asm volatile("cp.async.wait_group 1;" ::: "memory"); }
