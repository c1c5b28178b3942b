// The host twin of templates/ptx/. The emulator's compiler puts it in place of every file there.
#pragma once

#include "instructions.h"

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define UNROLL_BY(count)

// ---- What CUDA gives without a header

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline u32 min(u32 a, u32 b) { return a < b ? a : b; }
inline u32 max(u32 a, u32 b) { return a > b ? a : b; }
inline i64 min(i64 a, i64 b) { return a < b ? a : b; }
inline i64 max(i64 a, i64 b) { return a > b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fabsf(float x) { return __builtin_fabsf(x); }
inline float floorf(float x) { return __builtin_floorf(x); }
inline float sqrtf(float x) { return __builtin_sqrtf(x); }
inline float expf(float x) { return __builtin_expf(x); }
inline float logf(float x) { return __builtin_logf(x); }
inline float tanhf(float x) { return __builtin_tanhf(x); }
inline float powf(float a, float b) { return __builtin_powf(a, b); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

template <class To, class From>
To same_bits(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// ---- base.cuh

using emulator::cta_count;
using emulator::cta_index;
using emulator::shared_offset;
using emulator::sync_cta;
using emulator::thread_index;

inline int lane_index() { return thread_index() % 32; }

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(emulator::shared_memory(sizeof(Layout)));
}

inline void sync_warp() { emulator::ballot(true); }
inline bool any_lane(bool holds) { return emulator::ballot(holds) != 0; }
inline u32 lanes_where(bool holds) { return emulator::ballot(holds); }
inline int count_bits(u32 bits) { return __builtin_popcount(bits); }
inline int uniform(int x) { return same_bits<int>(emulator::shuffle(same_bits<u32>(x), 0)); }

inline float shuffle(float x, int lane) { return same_bits<float>(emulator::shuffle(same_bits<u32>(x), lane)); }
inline int shuffle(int x, int lane) { return same_bits<int>(emulator::shuffle(same_bits<u32>(x), lane)); }
inline u32 shuffle_bits_xor(u32 x, int lanes) { return emulator::shuffle(x, lane_index() ^ lanes); }

inline u64 shuffle_wide(u64 x, int lane) {
  const u64 high = emulator::shuffle(static_cast<u32>(x >> 32), lane);
  return high << 32 | emulator::shuffle(static_cast<u32>(x), lane);
}

inline float shuffle_xor(float x, int lanes) {
  return same_bits<float>(emulator::shuffle(same_bits<u32>(x), lane_index() ^ lanes));
}

inline u32 count_up_to(u32* counter, u32 last) {
  const u32 old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

inline void add_atomically(float* sum, float x) { *sum += x; }
inline void set_bits_atomically(u32* word, u32 bits, bool when) {
  if (when) *word |= bits;
}
inline void fence_device() {}
inline u32 count_fenced(u32* counter, u32 last) { return count_up_to(counter, last); }

template <int THREADS>
void named_sync(int name) {
  emulator::named_barrier(name, THREADS, true);
}

template <int THREADS>
void named_arrive(int name) {
  emulator::named_barrier(name, THREADS, false);
}

inline u32 shared_address(const void* pointer) { return emulator::place_in_cluster() << 24 | shared_offset(pointer); }

// ---- launch.cuh

using emulator::await_count;
using emulator::await_earlier_launch;

inline void allow_later_launch() {}

// ---- math.cuh

constexpr float LOG2_E = 1.4426950408889634f;

inline float minus_infinity() { return -__builtin_inff(); }
inline float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? x * 0.f : x; }
inline float float_from_bits(u32 bits) { return same_bits<float>(bits); }
inline u32 bits_from_float(float x) { return same_bits<u32>(x); }
inline u16 half_from_float(float x) { return static_cast<u16>(emulator::encode(emulator::Dtype::FP16, x, false)); }
inline float float_from_half(u16 half) { return emulator::decode(emulator::Dtype::FP16, half); }
inline float multiply_rounded(float a, float b) { return a * b; }
inline float max_as_integers(float a, float b, float c) {
  return same_bits<float>(max(max(same_bits<int>(a), same_bits<int>(b)), same_bits<int>(c)));
}
inline float float_from_integer(float bits) { return static_cast<float>(same_bits<int>(bits)); }
inline float float_from_integer_if(float bits, bool is_integer) { return is_integer ? float_from_integer(bits) : bits; }
inline float fast_exp2(float x) { return flush_subnormal(__builtin_exp2f(x)); }
inline float fast_log2(float x) { return __builtin_log2f(flush_subnormal(x)); }
inline float fast_sqrt(float x) { return __builtin_sqrtf(flush_subnormal(x)); }
inline float fast_reciprocal(float x) { return flush_subnormal(1.f / flush_subnormal(x)); }

template <emulator::Dtype KIND>
struct Half {
  static constexpr emulator::Dtype DTYPE = KIND;

  static u32 pack(float low, float high, bool clamp = false) {
    return emulator::encode(DTYPE, high, clamp) << 16 | emulator::encode(DTYPE, low, clamp);
  }
  static u32 pack_finite(float low, float high) { return pack(low, high, true); }
  static u32 multiply(u32 a, u32 b) {
    const auto value = [](u32 bits) { return emulator::decode(DTYPE, static_cast<u16>(bits)); };
    return pack(value(a) * value(b), value(a >> 16) * value(b >> 16));
  }
  static float round(float x) { return emulator::decode(DTYPE, emulator::encode(DTYPE, x, false)); }
};

using Bf16 = Half<emulator::Dtype::BF16>;
using Fp16 = Half<emulator::Dtype::FP16>;

// ---- barrier.cuh

struct Barrier {
  u64 state;

  void init(u32 arrivals) { emulator::barrier_init(shared_offset(this), arrivals); }
  void arrive(bool when = true) {
    if (when) emulator::barrier_arrive(shared_offset(this), 0);
  }
  void arrive_expecting(u32 bytes) { emulator::barrier_arrive(shared_offset(this), bytes); }
  void expect_copies() { emulator::barrier_expect_copies(shared_offset(this)); }
  void wait(u32 parity) { emulator::barrier_wait(shared_offset(this), parity); }
};

// ---- tma.cuh

struct alignas(128) TensorMap {
  u64 opaque[16];
};

using emulator::fence_shared_for_async;
using emulator::tma_wait_stores;

// The PTX manual promises that elect.sync picks some lane, not lane 0, so the emulator picks another.
inline bool elect_lane() { return emulator::ballot(true) && lane_index() == 5; }

inline void tma_prefetch_map(const TensorMap& /*map*/) {}
inline void tma_prefetch(const TensorMap& /*map*/, int /*channel*/, int /*token*/, int /*head*/, int /*batch*/) {}
inline void tma_prefetch(const TensorMap& /*map*/, const int (&/*at*/)[5]) {}

inline void tma_load(void* to, Barrier& full, const TensorMap& map, int channel, int token, int head, int batch,
                     bool /*is_read_once*/ = false) {
  emulator::tma_load(shared_offset(to), shared_offset(&full), &map, {{channel, token, head, batch}, 4});
}

inline void tma_store(const void* from, const TensorMap& map, int channel, int token, int head, int batch) {
  emulator::tma_store(shared_offset(from), &map, {{channel, token, head, batch}, 4});
}

inline void tma_load(void* to, Barrier& full, const TensorMap& map, const int (&at)[5]) {
  emulator::tma_load(shared_offset(to), shared_offset(&full), &map, {{at[0], at[1], at[2], at[3], at[4]}, 5});
}

inline void tma_store(const void* from, const TensorMap& map, const int (&at)[5]) {
  emulator::tma_store(shared_offset(from), &map, {{at[0], at[1], at[2], at[3], at[4]}, 5});
}

inline void bulk_load(void* to, Barrier& full, const void* from, u32 bytes) {
  emulator::bulk_load(shared_offset(to), shared_offset(&full), from, bytes);
}

// ---- cluster.cuh

using emulator::sync_cluster;

inline void arrive_at_partner(Barrier& barrier, bool when = true) {
  if (when) emulator::barrier_arrive_at_partner(shared_offset(&barrier));
}

inline void send_to_partner(u32& to, Barrier& full, u32 word) {
  emulator::send_to_partner(shared_offset(&to), shared_offset(&full), word);
}

inline void copy_to_partner(void* place, Barrier& full, u32 bytes) {
  emulator::copy_to_partner(shared_offset(place), shared_offset(&full), bytes);
}

inline void tma_multicast(void* to, Barrier& full, const TensorMap& map, int channel, int token, int head, int batch) {
  emulator::tma_load(shared_offset(to), shared_offset(&full), &map, {{channel, token, head, batch}, 4}, true);
}

inline void bulk_multicast(void* to, Barrier& full, const void* from, u32 bytes) {
  emulator::bulk_load(shared_offset(to), shared_offset(&full), from, bytes, true);
}

// ---- matrix.cuh

template <class... Registers>
void store_matrices(u32 row_address, Registers... registers) {
  const u32 all[] = {registers...};
  emulator::store_matrices(row_address % (1 << 24), all, sizeof...(registers));
}

inline void load_matrices(u32 (&to)[4], const void* row) { emulator::load_matrices(shared_offset(row), to, false); }

inline void load_matrices_transposed(u32 (&to)[4], const void* row) {
  emulator::load_matrices(shared_offset(row), to, true);
}

// ---- memory.cuh

struct alignas(16) Chunk {
  u32 word[4];
};

using emulator::end_copy_group;
using emulator::wait_copies;
using emulator::wait_earlier_copies;

inline const u16* opaque(const u16* pointer) { return pointer; }
inline u32 opaque(u32 x) { return x; }

inline Chunk load_global(const void* from) {
  Chunk chunk;
  emulator::copy_global(&chunk, from);
  return chunk;
}

inline void prefetch(const void* /*at*/) {}
inline void prefetch_to_l2(const void* /*at*/) {}
inline int load_global_if(const int* from, bool reads, int otherwise) { return reads ? *from : otherwise; }
inline float load_global_if(const float* from, bool reads) { return reads ? *from : 0.f; }

inline Chunk load_global_if(const Chunk* from, bool reads) { return reads ? load_global(from) : Chunk{}; }
inline u16 load_global_if(const u16* from, bool reads) { return reads ? *from : 0; }
inline u64 load_global_if(const u64* from, bool reads) { return reads ? *from : 0; }

inline Chunk load_shared(const void* from) {
  Chunk chunk;
  emulator::load_shared(shared_offset(from), &chunk);
  return chunk;
}

inline void add_four_atomically(float* sums, float a, float b, float c, float d) {
  sums[0] += a, sums[1] += b, sums[2] += c, sums[3] += d;
}

inline void store_global(void* to, const Chunk& chunk) { emulator::copy_global(to, &chunk); }
inline void store_streaming(void* to, const Chunk& chunk) { store_global(to, chunk); }
inline void store_global(float* to, float low, float high) { to[0] = low, to[1] = high; }
inline void store_global(u16* to, u32 pair) { __builtin_memcpy(to, &pair, sizeof pair); }
inline void store_global(u64* to, u64 bytes) { __builtin_memcpy(to, &bytes, sizeof bytes); }
inline void store_shared(void* to, const Chunk& chunk) { emulator::store_shared(shared_offset(to), &chunk); }
inline void store_shared(void* to, u32 word) { __builtin_memcpy(to, &word, sizeof word); }
inline void copy_async(void* to, const void* from, bool reads) { emulator::copy_async(shared_offset(to), from, reads); }

// ---- mma.cuh

template <class Element>
struct MmaM16N8K16 {
  static void add(float* d, const u32* a, const u32* b) { emulator::mma_m16n8(Element::DTYPE, 16, d, a, b); }
};

inline void mma_m16n8k8(float* d, const u32* a, u32 b) { emulator::mma_m16n8(emulator::Dtype::FP16, 8, d, a, &b); }
inline void mma_m8n8k4_by_columns(float* d, const u32* a, const u32* b) { emulator::mma_m8n8k4(d, a, b, false); }
inline void mma_m8n8k4_by_rows(float* d, const u32* a, const u32* b) { emulator::mma_m8n8k4(d, a, b, true); }

// ---- narrow.cuh

struct E4m3;
struct E5m2;
struct Mxfp8;
struct Nvfp4;
struct Int8;
struct Int4;

template <class Format>
inline constexpr emulator::Dtype DTYPE_OF = Format::DTYPE;
template <>
inline constexpr emulator::Dtype DTYPE_OF<E4m3> = emulator::Dtype::E4M3;
template <>
inline constexpr emulator::Dtype DTYPE_OF<E5m2> = emulator::Dtype::E5M2;
template <>
inline constexpr emulator::Dtype DTYPE_OF<Mxfp8> = emulator::Dtype::E4M3;
template <>
inline constexpr emulator::Dtype DTYPE_OF<Nvfp4> = emulator::Dtype::E2M1;
template <>
inline constexpr emulator::Dtype DTYPE_OF<Int8> = emulator::Dtype::S8;
template <>
inline constexpr emulator::Dtype DTYPE_OF<Int4> = emulator::Dtype::S4;

template <class Format, int BITS = 8>
u32 pack_four(float a, float b, float c, float d) {
  const auto code = [](float x) { return emulator::encode_narrow(DTYPE_OF<Format>, x); };
  return code(a) | code(b) << BITS | code(c) << 2 * BITS | code(d) << 3 * BITS;
}

inline u32 pack_four_e2m1(float a, float b, float c, float d) { return pack_four<Nvfp4, 4>(a, b, c, d); }

inline u32 permute_bytes(u32 word, u32 selector) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const u32 byte = word >> 8 * (selector & 3) & 0xff;
    result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

inline u32 halves_from_e4m3(u32 codes, int which) {
  const auto value = [&](int i) { return emulator::decode_narrow(DTYPE_OF<E4m3>, codes >> 8 * i & 0xff); };
  return Fp16::pack(value(2 * which), value(2 * which + 1));
}

template <class A, class B>
struct MmaM16N8K32 {
  static void add(float* d, const u32* a, const u32* b) { emulator::mma_narrow({DTYPE_OF<A>, DTYPE_OF<B>, d, a, b}); }
};

template <class A, class B>
struct ScaledMma {
  static void add(float* d, const u32* a, const u32* b, u32 a_scales, u32 b_scales, u16 byte, u16 b_lane) {
    emulator::mma_narrow({DTYPE_OF<A>, DTYPE_OF<B>, d, a, b, true, a_scales, b_scales, byte, b_lane});
  }
};

template <class Format>
void mma_m8n8(float* d, u32 a, u32 b) {
  emulator::mma_m8n8(DTYPE_OF<Format>, d, a, b);
}

// ---- wgmma.cuh, and the headers for each shape

using emulator::wgmma_commit;
using emulator::wgmma_fence;

template <int COUNT>
void release_registers() {
  emulator::set_registers(COUNT);
}

template <int COUNT>
void claim_registers() {
  emulator::set_registers(COUNT);
}

template <int PENDING>
void wgmma_wait() {
  emulator::wgmma_wait(PENDING);
}

template <class Registers>
void pin(Registers& /*registers*/, int /*first*/ = 0, int /*end*/ = 0) {}

template <class Element, int N>
struct Wgmma {
  static_assert(N % 8 == 0 && N >= 8 && N <= 256);

  static void set(float (&d)[N / 2], u64 a, u64 b) {
    emulator::wgmma({DTYPE_OF<Element>, N, d, nullptr, a, b, false, false});
  }
  static void add(float (&d)[N / 2], u64 a, u64 b) {
    emulator::wgmma({DTYPE_OF<Element>, N, d, nullptr, a, b, false, true});
  }
  static void from_registers(float (&d)[N / 2], const u32* a, u64 b, bool adds) {
    emulator::wgmma({DTYPE_OF<Element>, N, d, a, 0, b, true, adds});
  }
  static void set_held(float (&d)[N / 2], const u32* a, u64 b) {
    emulator::wgmma({DTYPE_OF<Element>, N, d, a, 0, b, false, false});
  }
  static void add_held(float (&d)[N / 2], const u32* a, u64 b) {
    emulator::wgmma({DTYPE_OF<Element>, N, d, a, 0, b, false, true});
  }
  static void set_transposed(float (&d)[N / 2], u64 a, u64 b) {
    emulator::wgmma({DTYPE_OF<Element>, N, d, nullptr, a, b, true, false, true});
  }
  static void add_transposed(float (&d)[N / 2], u64 a, u64 b) {
    emulator::wgmma({DTYPE_OF<Element>, N, d, nullptr, a, b, true, true, true});
  }
};

// ---- tcgen05.cuh

using emulator::tensor_fence_after_sync;
using emulator::tensor_fence_before_sync;
using emulator::tensor_free;
using emulator::tensor_wait_loads;
using emulator::tensor_wait_stores;
using emulator::TensorKind;

inline void tensor_allocate(u32& slot, u32 columns) {
  emulator::tensor_allocate(shared_offset(&slot), columns);
  emulator::tensor_forgo_allocating();
}

inline void tensor_load(u32 address, float* to) { emulator::tensor_load(address, to, 32); }
inline void tensor_commit(Barrier& barrier) { emulator::tensor_commit(shared_offset(&barrier)); }

template <int COUNT>
void tensor_store(u32 address, const u32 (&words)[COUNT]) {
  emulator::tensor_store(address, words, COUNT);
}

template <TensorKind KIND, class A>
void tensor_multiply(u32 d, A a, u64 b, u32 instruction, u32 a_scales, u32 b_scales, bool adds) {
  emulator::tensor_multiply({KIND, d, a, b, sizeof(A) == sizeof(u32), instruction, a_scales, b_scales, adds});
}

// ---- float_pair.cuh

struct FloatPair {
  float low, high;
};

inline FloatPair operator+(FloatPair a, FloatPair b) { return {a.low + b.low, a.high + b.high}; }
inline FloatPair operator*(FloatPair a, FloatPair b) { return {a.low * b.low, a.high * b.high}; }
inline FloatPair multiply_add(FloatPair a, FloatPair b, FloatPair c) {
  return {fmaf(a.low, b.low, c.low), fmaf(a.high, b.high, c.high)};
}

inline float max_of_three(float a, float b, float c) { return fmaxf(fmaxf(a, b), c); }
inline float max_or_nan(float x, float least) { return x < least ? least : x; }

// ---- What the driver calls: a kernel, with its one argument

template <class Arguments>
void call_kernel(void (*kernel)(Arguments), const void* argument) {
  kernel(*static_cast<const Arguments*>(argument));
}
