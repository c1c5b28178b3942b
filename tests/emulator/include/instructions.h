// The instructions that the emulator executes for the running thread. Kernels reach them through ptx.h.
// Addresses in shared memory are offsets from its start.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

using u32 = unsigned;
using u64 = unsigned long long;

enum class Dtype { FP16, BF16, E4M3, E5M2, E2M1, S8, S4 };

u32 encode(Dtype dtype, float value, bool clamp_to_finite);
float decode(Dtype dtype, u32 bits);
u32 encode_narrow(Dtype dtype, float value);
float decode_narrow(Dtype dtype, u32 code);

int thread_index();
int cta_index();
int cta_count();
void* shared_memory(u64 bytes);
u32 shared_offset(const void* pointer);
void set_registers(int count);
void await_earlier_launch();
void await_count(const u32* counter, u32 count);

// These instructions are warp-wide: each lane deposits its operands, and the last lane to arrive computes the result.
u32 shuffle(u32 value, int source_lane);
u32 ballot(bool holds);
void store_matrices(u32 row_address, const u32* registers, int count);

void load_matrices(u32 row_address, u32* registers, bool transposed);
void mma_m16n8(Dtype dtype, int depth, float* d, const u32* a, const u32* b);
void mma_m8n8k4(float* d, const u32* a, const u32* b, bool b_by_rows);

struct NarrowMma {
  Dtype a_dtype, b_dtype;
  float* d;
  const u32 *a, *b;
  bool is_scaled = false;
  u32 a_scales = 0, b_scales = 0;
  int byte = 0, b_lane = 0;
};

void mma_narrow(const NarrowMma& mma);
void mma_m8n8(Dtype dtype, float* d, u32 a, u32 b);

// These loads, stores and copies move 16 bytes at a time.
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
void barrier_arrive_at_partner(u32 address);
void barrier_expect_copies(u32 address);
void barrier_wait(u32 address, u32 parity);

int place_in_cluster();
void sync_cluster();
void send_to_partner(u32 to, u32 barrier, u32 word);
void copy_to_partner(u32 place, u32 barrier, u32 bytes);

struct Coordinates {
  int at[5];
  int rank;
};

void fence_shared_for_async();
void tma_load(u32 to, u32 barrier, const void* map, Coordinates coordinates, bool multicasts = false);
void bulk_load(u32 to, u32 barrier, const void* from, u32 bytes, bool multicasts = false);
void tma_store(u32 from, const void* map, Coordinates coordinates);
void tma_wait_stores();

struct Product {
  Dtype dtype;  // the operands' dtype, except that with a narrow B, an A in registers is E4M3
  int n;
  float* d;
  const u32* a_registers;  // A's fragment, or null if A is in shared memory at a_descriptor
  u64 a_descriptor, b_descriptor;
  bool b_transposed, adds, a_transposed = false;
};

void wgmma(const Product& product);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

// These are the tcgen05 instructions. The first seven are warp-wide, and loads and stores have the shape 32x32b.
void tensor_allocate(u32 slot, u32 columns);
void tensor_forgo_allocating();
void tensor_free(u32 address, u32 columns);
void tensor_load(u32 address, void* to, int count);
void tensor_store(u32 address, const void* from, int count);
void tensor_wait_loads();
void tensor_wait_stores();
void tensor_fence_before_sync();
void tensor_fence_after_sync();
void tensor_commit(u32 barrier);

// PTX calls these kinds f16, f8f6f4, mxf8f6f4 and mxf4nvf4.
enum class TensorKind { F16, FP8, MXFP8, NVFP4 };

struct TensorProduct {
  TensorKind kind;
  u32 d;
  u64 a, b;  // shared memory descriptors, unless `a` is an address in tensor memory
  bool a_is_in_tensor_memory;
  u32 instruction, a_scales, b_scales;
  bool adds;
};

void tensor_multiply(const TensorProduct& product);

}  // namespace emulator
#pragma GCC visibility pop
