// Emulates TMA's tiled tensor copies: PTX ISA, "Tensors" and cp.async.bulk.tensor.
#include <algorithm>
#include <cstring>

#include "machine.h"
#include "tensor_map.h"

namespace emulator {

namespace {

struct Copy {
  Cta* cta;
  TensorMap map;
  Coordinates start;
  u32 shared_address, bytes;

  Copy(u32 address, const void* opaque, Coordinates coordinates)
      : cta(machine.thread->cta), map(), start(coordinates), shared_address(address) {
    memcpy(&map, opaque, sizeof map);
    if (map.magic != TensorMap::MAGIC) fault("TMA was given something that is not a tensor map");
    if (static_cast<int>(map.rank) != start.rank) fault("%d coordinates for a map of rank %u", start.rank, map.rank);
    if (start.at[0] * map.element_bytes % 16) fault("the first coordinate, %d, is off a 16-byte boundary", start.at[0]);
    if (map.flags & TensorMap::PROBES_128_KIB) check_probe();
    bytes = map.element_bytes;
    for (u32 axis = 0; axis < map.rank; axis++) bytes *= map.box[axis];
    shared_bytes(*cta, address, bytes, 128);  // the swizzle follows the address, so a box may begin on any of its rows
  }

  void check_probe() const {
    u64 reach = map.element_bytes;
    for (u32 axis = 0; axis < map.rank; axis++) {
      if (map.extent[axis] >= 1 << 30) fault("a sliding tensor map has bit 85 set");
      reach += (map.extent[axis] - 1) * map.stride[axis];
    }
    if (reach < 128 << 10) fault("a tensor map of %llu bytes has bit 85 set", static_cast<unsigned long long>(reach));
  }

  // Calls visit(shared, global, bytes inside the tensor) for each 16 bytes of the box, which is dense in shared
  // memory, first axis fastest.
  template <class Visit>
  void each_chunk(Visit visit) const {
    for (u32 offset = 0; offset < bytes; offset += 16) {
      u32 element = offset / map.element_bytes;
      u64 inside = 16, global_offset = 0;
      for (u32 axis = 0; axis < map.rank; element /= map.box[axis++]) {
        const auto at = static_cast<u64>(start.at[axis] + static_cast<long long>(element % map.box[axis]));
        if (at >= map.extent[axis]) inside = 0;
        if (axis == 0) inside = std::min(inside, (map.extent[0] - at) * map.element_bytes);
        global_offset += at * map.stride[axis];
      }
      visit(&cta->shared[swizzled(shared_address + offset, map.swizzle_bytes)],
            inside ? map.address + global_offset : map.address, inside);
    }
  }
};

std::vector<Cta*> receivers(bool multicasts) {
  machine.thread->cta->has_multicast |= multicasts;
  if (multicasts) return {machine.thread->cta, &partner()};
  return {machine.thread->cta};
}

}  // namespace

void begin_load(Cta& cta, u32 to, u32 barrier, u32 bytes, const std::function<void()>& transfer) {
  for (const auto& warp : cta.warps) {
    if (warp->first_read >= to + bytes || warp->last_read < to) continue;
    fault("TMA overwrites shared address %u, but its reader has not fenced", std::max(to, warp->first_read));
  }
  Cta* const sender = machine.thread->cta;
  const auto complete = [=, &cta] {
    transfer();
    cta.pending_loads--, sender->pending_loads--;
    barrier_complete_bytes(cta, barrier, bytes);
  };
  cta.pending_loads++, sender->pending_loads++;
  if (machine.launch.completion == Completion::EARLY) return complete();
  memset(&cta.shared[to], POISON, bytes);
  machine.pending_loads.emplace_back(complete);
}

void bulk_load(u32 to, u32 barrier, const void* from, u32 bytes, bool multicasts) {
  if ((reinterpret_cast<uintptr_t>(from) | bytes) % 16) fault("a bulk copy's address or size is no multiple of 16");
  for (Cta* const cta : receivers(multicasts)) {
    char* const shared = shared_bytes(*cta, to, bytes, 16);
    begin_load(*cta, to, barrier, bytes, [=] { memcpy(shared, from, bytes); });
  }
}

void tma_load(u32 to, u32 barrier, const void* map, Coordinates coordinates, bool multicasts) {
  Copy copy(to, map, coordinates);
  for (Cta* const cta : receivers(multicasts)) {
    copy.cta = cta;
    begin_load(*cta, to, barrier, copy.bytes, [copy] {
      copy.each_chunk([](char* shared, const char* global, u64 inside) {
        memset(shared, 0, 16);
        memcpy(shared, global, inside);
      });
    });
  }
}

void tma_store(u32 from, const void* map, Coordinates coordinates) {
  const Copy copy(from, map, coordinates);
  if (*std::min_element(coordinates.at, coordinates.at + coordinates.rank) < 0)
    fault("a TMA store starts before the tensor");
  check_fenced(*copy.cta, from, copy.bytes);
  const auto complete = [copy] {
    copy.each_chunk([](const char* shared, char* global, u64 inside) { memcpy(global, shared, inside); });
  };
  if (machine.launch.completion == Completion::EARLY) return complete();
  machine.thread->pending_stores.emplace_back(complete);
}

void tma_wait_stores() {
  maybe_preempt();
  for (const auto& complete : machine.thread->pending_stores) complete();
  machine.thread->pending_stores.clear();
}

}  // namespace emulator
