// Emulates shared memory, and converts the dtypes that are stored in it.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "machine.h"

namespace emulator {

namespace {

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Drops the low bits, rounding to nearest even.
u32 round_off(u32 bits, int dropped) { return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped; }

}  // namespace

u32 encode(Dtype dtype, float value, bool clamp_to_finite) {
  if (std::isnan(value)) return 0x7fff;
  const u32 infinity = dtype == Dtype::BF16 ? 0x7f80 : 0x7c00;
  const float size = std::fabs(value);
  u32 bits = round_off(same_bits<u32>(size), 16);
  if (dtype == Dtype::FP16) {
    bits = size < 0x1p-14F ? static_cast<u32>(std::nearbyint(size * 0x1p24F))
                           : round_off(same_bits<u32>(size) - (112U << 23), 13);
  }
  return (std::signbit(value) ? 0x8000 : 0) | std::min(bits, infinity - clamp_to_finite);
}

float decode(Dtype dtype, u32 bits) {
  if (dtype == Dtype::BF16) return same_bits<float>(bits << 16);
  const u32 sign = (bits & 0x8000) << 16, size = (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return same_bits<float>(sign | size | 0x7f800000);
  if ((bits & 0x7c00) == 0) return static_cast<float>(bits & 0x3ff) * (sign ? -0x1p-24F : 0x1p-24F);
  return same_bits<float>(sign | (size + (112U << 23)));
}

char* shared_bytes(Cta& cta, u32 address, u32 bytes, u32 alignment) {
  if (u64{address} + bytes > cta.shared.size()) {
    fault("%u bytes at shared address %u lie outside the %zu of this launch", bytes, address, cta.shared.size());
  }
  if (address % alignment) fault("shared address %u is not a multiple of %u", address, alignment);
  return cta.shared.data() + address;
}

void* shared_memory(u64 bytes) { return shared_bytes(*machine.thread->cta, 0, static_cast<u32>(bytes), 1); }

u32 shared_offset(const void* pointer) {
  const std::vector<char>& shared = machine.thread->cta->shared;
  const auto address = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(shared.data());
  if (address >= shared.size()) fault("a pointer that should be to shared memory is not");
  return static_cast<u32>(address);
}

namespace {

char* chunk_at(u32 address) {
  if (machine.launch.counts_conflicts) machine.thread->chunk_accesses.push_back(address);
  return shared_bytes(*machine.thread->cta, address, 16, 16);
}

void check_aligned(const void* pointer) {
  if (reinterpret_cast<uintptr_t>(pointer) % 16) fault("the address %p is not a multiple of 16", pointer);
}

}  // namespace

void load_shared(u32 address, void* to) { memcpy(to, chunk_at(address), 16); }
void store_shared(u32 address, const void* from) { memcpy(chunk_at(address), from, 16); }

void copy_global(void* to, const void* from) {
  check_aligned(to);
  check_aligned(from);
  memcpy(to, from, 16);
}

void copy_async(u32 to, const void* from, bool reads) {
  check_aligned(from);
  char* const chunk = chunk_at(to);
  const auto complete = [chunk, source = reads ? from : nullptr] {
    source ? memcpy(chunk, source, 16) : memset(chunk, 0, 16);
  };
  if (machine.launch.completion == Completion::EARLY) return complete();
  memset(chunk, POISON, 16);
  machine.thread->pending_copies.emplace_back(complete);
}

void end_copy_group() {
  Thread& thread = *machine.thread;
  thread.earlier_copies = std::exchange(thread.grouped_copies, thread.pending_copies.size());
}

void wait_earlier_copies() {
  Thread& thread = *machine.thread;
  const auto first = thread.pending_copies.begin(), end = first + static_cast<ptrdiff_t>(thread.earlier_copies);
  std::for_each(first, end, [](const auto& complete) { complete(); });
  thread.pending_copies.erase(first, end);
  thread.grouped_copies -= std::exchange(thread.earlier_copies, 0);
}

void wait_copies() {
  end_copy_group();
  end_copy_group();
  wait_earlier_copies();
}

void count_wavefront(const std::array<u32, 8>& addresses) {
  std::array<u32, 8> sorted = addresses, in_banks = {};
  std::sort(sorted.begin(), sorted.end());
  std::for_each(sorted.begin(), std::unique(sorted.begin(), sorted.end()),
                [&](u32 address) { in_banks[address / 16 % 8]++; });
  const u32 wavefronts = *std::max_element(in_banks.begin(), in_banks.end());
  machine.wavefronts += wavefronts;
  machine.conflicts += wavefronts - 1;
}

void count_chunk_accesses(Warp& warp) {
  for (int first = 0; first < LANES; first += 8) {
    const std::vector<u32>& leader = warp.lanes[first].chunk_accesses;
    for (size_t n = 0; n < leader.size(); n++) {
      std::array<u32, 8> addresses = {};
      for (int i = 0; i < 8; i++) {
        const std::vector<u32>& own = warp.lanes[first + i].chunk_accesses;
        // A lane that skipped some accesses cannot be matched to instructions, so it takes the leader's address.
        addresses[i] = own.size() == leader.size() ? own[n] : leader[n];
      }
      count_wavefront(addresses);
    }
  }
  for (Thread& thread : warp.lanes) thread.chunk_accesses.clear();
}

void fence_shared_for_async() {
  machine.thread->tensor.needs_proxy_fence = false;
  Warp& warp = *machine.thread->warp;
  warp.unfenced_lanes &= ~(1U << thread_index() % LANES);
  if (!warp.unfenced_lanes) warp.written_rows.clear();
  warp.unfenced_readers &= ~(1U << thread_index() % LANES);
  if (!warp.unfenced_readers) warp.forget_reads();
}

void check_fenced(const Cta& cta, u32 address, u32 bytes) {
  for (const auto& warp : cta.warps) {
    for (const u32 row : warp->written_rows) {
      if (row - address < bytes) fault("shared address %u is read asynchronously, but its writer has not fenced", row);
    }
  }
}

}  // namespace emulator
