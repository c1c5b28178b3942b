// One instruction at a time, on exact data, so that the emulator can be held to what an H100 did.
// CTA i runs probe i, and writes its result to the i-th 64 KiB of O.
#include "core/soft_dtypes.cuh"
#include "ptx/matrix.cuh"
#include "ptx/memory.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma_bf16_n128.cuh"
#include "ptx/wgmma_e4m3_n128.cuh"
#include "ptx/wgmma_fp16_n72.cuh"
#include "ptx/wgmma_int8_n128.cuh"

constexpr int THREADS = 128, WORDS = 8192;

struct Arguments {
  TensorMap from, to;
  u16* in;
  u32* out;
};

struct Shared {
  u32 word[WORDS];
  Barrier barrier;
};

DEVICE u32 scramble(u32 x) { return (x * 2654435761u ^ x * 2654435761u >> 15) * 2246822519u; }

template <class Element>
DEVICE u32 small_integers(u32 seed) {
  return Element::pack(static_cast<int>(scramble(seed) >> 28) - 8, static_cast<int>(scramble(~seed) >> 28) - 8);
}

template <class Element>
DEVICE void fill(Shared& shared) {
  for (int i = thread_index(); i < WORDS; i += THREADS) shared.word[i] = small_integers<Element>(i);
  fence_shared_for_async();
  sync_cta();
}

DEVICE void dump(const Shared& shared, u32* out) {
  sync_cta();
  for (int i = thread_index(); i < WORDS; i += THREADS) out[i] = shared.word[i];
}

DEVICE u64 descriptor(const Shared& shared, u32 offset, u32 leading) {
  return u64{0x40000040} << 32 | leading / 16 << 16 | (shared_address(&shared) + offset) / 16;
}

// Boxes that hang over the tensor's start, and over its last token and channel.
DEVICE void probe_tma_load(const Arguments& args, Shared& shared, u32* out) {
  if (thread_index() == 0) shared.barrier.init(1);
  fill<Bf16>(shared);
  if (thread_index() == 0) {
    shared.barrier.arrive_expecting(2 * 8192);
    tma_load(&shared.word[0], shared.barrier, args.from, 0, -5, 0, 0);
    tma_load(&shared.word[2048], shared.barrier, args.from, 64, 20, 0, 0);
  }
  shared.barrier.wait(0);
  dump(shared, out);
}

DEVICE void probe_tma_store(const Arguments& args, Shared& shared) {
  fill<Bf16>(shared);
  if (thread_index() != 0) return;
  tma_store(&shared.word[0], args.to, 0, 0, 0, 0);
  tma_store(&shared.word[2048], args.to, 64, 20, 0, 0);
  tma_wait_stores();
}

DEVICE void probe_stmatrix(Shared& shared, u32* out) {
  fill<Bf16>(shared);
  const u32 t = thread_index(), row = t * 37 % THREADS * 4;
  store_matrices(shared_address(&shared.word[row]), t, t + 1000, t + 2000, t + 3000);
  store_matrices(shared_address(&shared.word[1024 + row]), t + 4000, t + 5000);
  dump(shared, out);
}

template <class Element, int N>
DEVICE void probe_wgmma(Shared& shared, u32* out, bool from_registers) {
  fill<Element>(shared);
  float d[N / 2];
  u32 a[4];
  for (int i = 0; i < 4; i++) a[i] = small_integers<Element>(WORDS + 4 * thread_index() + i);
  for (float& x : d) x = 1000.f;
  pin(d);
  pin(a);
  wgmma_fence();
  if (from_registers) {
    Wgmma<Element, N>::from_registers(d, a, descriptor(shared, 0, 8192), false);
    Wgmma<Element, N>::from_registers(d, a, descriptor(shared, 2048, 8192), true);
  } else {
    Wgmma<Element, N>::set(d, descriptor(shared, 0, 16), descriptor(shared, 8192, 16));
    Wgmma<Element, N>::add(d, descriptor(shared, 96, 16), descriptor(shared, 8192 + 32, 16));
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(d);
  for (int i = 0; i < N / 2; i++) out[thread_index() * N / 2 + i] = static_cast<int>(d[i]);
}

// Every exponent, with ties, infinities and NaNs.
template <class Element>
DEVICE void probe_cvt(u32* out) {
  for (u32 i = thread_index(); i < WORDS; i += THREADS) {
    const float x = float_from_bits(scramble(i) & 0xfffff000), y = float_from_bits(i << 19 | (i % 2 ? 0x7f000 : 0));
    out[2 * i] = Element::pack(x, y);
    out[2 * i + 1] = Element::pack_finite(float_from_half(half_from_float(x)), y);
  }
}

// The softmax relies on 2^n being exact.
DEVICE void probe_lanes(u32* out) {
  const int t = thread_index();
  out[t] = fast_exp2(t - 64.f) == float_from_bits((t + 63) << 23);
  out[THREADS + t] = Bf16::pack(fast_exp2(-100.f - t), shuffle_xor(t, 1) + 200.f * shuffle_xor(t % 4, 2));
  out[2 * THREADS + t] = uniform(t) + 1000 * any_lane(t == 70);
  if (t != 0) return;
  u32* const counter = out + 3 * THREADS;
  for (int i = 1; i < 8; i++) counter[i] = count_up_to(counter, 2);
}

DEVICE void probe_ldmatrix(Shared& shared, u32* out) {
  fill<Bf16>(shared);
  u32 plain[4], transposed[4];
  load_matrices(plain, &shared.word[thread_index() * 37 % THREADS * 4]);
  load_matrices_transposed(transposed, &shared.word[thread_index() * 37 % THREADS * 4]);
  for (int i = 0; i < 4; i++) out[8 * thread_index() + i] = plain[i], out[8 * thread_index() + 4 + i] = transposed[i];
}

DEVICE void probe_mma(u32* out) {
  u32 halves[6], bf16s[6];
  for (int i = 0; i < 6; i++) {
    halves[i] = small_integers<Fp16>(6 * thread_index() + i), bf16s[i] = small_integers<Bf16>(6 * thread_index() + i);
  }
  float d[28];
  for (int i = 0; i < 28; i++) d[i] = i;
  MmaM16N8K16<Fp16>::add(d, halves, halves + 4);
  MmaM16N8K16<Bf16>::add(d + 4, bf16s, bf16s + 4);
  mma_m16n8k8(d + 8, halves, halves[4]);
  mma_m8n8k4_by_columns(d + 12, halves, halves + 4);
  mma_m8n8k4_by_rows(d + 20, halves, halves + 4);
  for (int i = 0; i < 28; i++) out[28 * thread_index() + i] = static_cast<int>(d[i]);
}

DEVICE void probe_cp_async(const Arguments& args, Shared& shared, u32* out) {
  fill<Bf16>(shared);
  copy_async(&shared.word[8 * thread_index()], args.in + 24 * thread_index(), thread_index() % 3);
  wait_copies();
  dump(shared, out);
}

// Codes of E4M3 for 0, and for 2 to 3.5 in halves, of either sign. They serve as INT8 too.
DEVICE u32 small_codes(u32 seed) { return seed % 7 ? (scramble(seed) & 0x86868686) | 0x40404040 : 0; }

// The FP8 product from registers reads a B with no swizzle.
DEVICE void probe_narrow(Shared& shared, u32* out) {
  for (int i = thread_index(); i < WORDS; i += THREADS) shared.word[i] = small_codes(i);
  fence_shared_for_async();
  sync_cta();
  float from_shared[64], from_registers[64], integers[64], sums[12] = {};
  u32 a[6];
  for (int i = 0; i < 6; i++) a[i] = small_codes(WORDS + 6 * thread_index() + i);
  pin(a);
  wgmma_fence();
  Wgmma<E4m3, 128>::set(from_shared, descriptor(shared, 32, 16), descriptor(shared, 8192, 16));
  Wgmma<E4m3, 128>::set_held(from_registers, a, u64{8} << 32 | 128 << 16 | shared_address(&shared) / 16);
  Wgmma<Int8, 128>::set(integers, descriptor(shared, 32, 16), descriptor(shared, 8192, 16));
  wgmma_commit();
  wgmma_wait<0>();
  pin(from_shared), pin(from_registers), pin(integers);
  MmaM16N8K32<E4m3, E4m3>::add(sums, a, a + 4);
  MmaM16N8K32<Int8, Int8>::add(sums + 4, a, a + 4);
  mma_m8n8<Int8>(sums + 8, a[0], a[4]);
  u32* const own = out + 76 * thread_index();
  for (int i = 0; i < 64; i++)
    own[i] = static_cast<int>(4 * from_shared[i] + 8192 * from_registers[i]) ^ bits_from_float(integers[i]);
  for (int i = 0; i < 12; i++) own[64 + i] = i < 4 ? static_cast<int>(4 * sums[i]) : bits_from_float(sums[i]);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) probes(const __grid_constant__ Arguments args) {
  Shared& shared = shared_memory<Shared>();
  u32* const out = args.out + cta_index() * 2 * WORDS;
  const int probe = cta_index();
  if (probe == 0) probe_tma_store(args, shared);
  if (probe == 1) probe_tma_load(args, shared, out);
  if (probe == 2) probe_stmatrix(shared, out);
  if (probe == 3 || probe == 4) probe_wgmma<Bf16, 128>(shared, out, probe == 4);
  if (probe == 5 || probe == 6) probe_wgmma<Fp16, 72>(shared, out, probe == 6);
  if (probe == 7) probe_cvt<Bf16>(out);
  if (probe == 8) probe_cvt<Fp16>(out);
  if (probe == 9) probe_lanes(out);
  if (probe == 10) probe_ldmatrix(shared, out);
  if (probe == 11) probe_mma(out);
  if (probe == 12) probe_cp_async(args, shared, out);
  if (probe == 13) probe_narrow(shared, out);
  if (probe == 14) probe_cvt<SoftBf16>(out);
  if (probe == 15) probe_cvt<SoftFp16>(out);
}
