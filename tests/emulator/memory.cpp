// Shared memory, and the dtypes in it.
#include <cmath>
#include <cstring>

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

u32 shared_address(const void* pointer) {
  const std::vector<char>& shared = machine.thread->cta->shared;
  const auto address = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(shared.data());
  if (address >= shared.size()) fault("a pointer that should be to shared memory is not");
  return static_cast<u32>(address);
}

void fence_shared_for_async() {
  Warp& warp = *machine.thread->warp;
  warp.unfenced_lanes &= ~(1U << thread_index() % LANES);
  if (!warp.unfenced_lanes) warp.written_rows.clear();
}

void check_fenced(const Cta& cta, u32 address, u32 bytes) {
  for (const auto& warp : cta.warps) {
    for (const u32 row : warp->written_rows) {
      if (row - address < bytes) fault("shared address %u is read asynchronously, but its writer has not fenced", row);
    }
  }
}

}  // namespace emulator
