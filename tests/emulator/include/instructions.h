// The instructions that the emulator executes for the running thread. Kernels reach them through ptx.h.
// Addresses in shared memory are offsets from its start.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

using u32 = unsigned;
using u64 = unsigned long long;

enum class Dtype { FP16, BF16 };

u32 encode(Dtype dtype, float value, bool clamp_to_finite);
float decode(Dtype dtype, u32 bits);

int thread_index();
int cta_index();
int cta_count();
void* shared_memory(u64 bytes);
u32 shared_address(const void* pointer);
void set_registers(int count);
void await_earlier_launch();

// Warp-wide: the lanes deposit their operands, and the last to come computes.
u32 shuffle(u32 value, int source_lane);
u32 ballot(bool holds);
void store_matrices(u32 row_address, const u32* registers, int count);

void load_matrices(u32 row_address, u32* registers, bool transposed);
void mma_m16n8(Dtype dtype, int depth, float* d, const u32* a, const u32* b);
void mma_m8n8k4(float* d, const u32* a, const u32* b, bool b_by_rows);

// 16 bytes at a time.
void load_shared(u32 address, void* to);
void store_shared(u32 address, const void* from);
void copy_global(void* to, const void* from);
void copy_async(u32 to, const void* from, bool reads);
void wait_copies();
void end_copy_group();
void wait_earlier_copies();

void sync_cta();
void named_barrier(int name, int threads, bool waits);

void barrier_init(u32 address, u32 arrivals);
void barrier_arrive(u32 address, u32 expected_bytes);
void barrier_expect_copies(u32 address);
void barrier_wait(u32 address, u32 parity);

struct Coordinates {
  int at[5];
  int rank;
};

void fence_shared_for_async();
void tma_load(u32 to, u32 barrier, const void* map, Coordinates coordinates);
void tma_store(u32 from, const void* map, Coordinates coordinates);
void tma_wait_stores();

struct Product {
  Dtype dtype;
  int n;
  float* d;
  const u32* a_registers;  // or null, and then a_descriptor counts
  u64 a_descriptor, b_descriptor;
  bool b_transposed, adds, a_transposed = false;
};

void wgmma(const Product& product);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
#pragma GCC visibility pop
