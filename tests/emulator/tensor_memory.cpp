// Emulates tensor memory with its loads, stores, commits and fences: PTX ISA, "TensorCore 5th Generation Family
// Instructions". tcgen05.cpp has the products.
#include <algorithm>
#include <cstring>
#include <utility>

#include "machine.h"

namespace emulator {

u32 TensorMemory::allocate(u32 columns) {
  if (!may_allocate) fault("tcgen05.alloc follows tcgen05.relinquish_alloc_permit");
  if (columns < 32 || columns & (columns - 1)) fault("%u columns are not a power of 2 from 32 up", columns);
  u32 first = 0;
  for (const auto& [start, count] : allocations) first = start + count;
  if (first + columns > WIDTH) fault("tensor memory has no room for %u columns", columns);
  cells.resize(size_t{HEIGHT} * WIDTH, ~0U);  // a NaN in every dtype
  allocations[first] = columns;
  return first;
}

void TensorMemory::free(u32 address, u32 columns) {
  const auto found = allocations.find(address);
  if (found == allocations.end() || found->second != columns)
    fault("%u columns at %u are freed, but were not allocated", columns, address);
  allocations.erase(found);
}

u32* TensorMemory::words(u32 lane, u32 column, u32 count) {
  const auto holds = [&](const auto& range) {
    return column >= range.first && column + count <= range.first + range.second;
  };
  if (lane >= HEIGHT || std::none_of(allocations.begin(), allocations.end(), holds))
    fault("%u columns at lane %u, column %u of tensor memory are not allocated", count, lane, column);
  return &cells[lane * WIDTH + column];
}

namespace {

// Waits for the whole warp, whose lanes must all give the same operand. Returns true in the last lane to arrive.
bool gather_alike(const char* instruction, u32 operand) {
  if (!gather(instruction, &operand)) return false;
  for (int lane = 0; lane < LANES; lane++) {
    if (operand_of<u32>(lane) != operand) fault("the lanes of %s give different operands", instruction);
  }
  disperse();
  return true;
}

// In the shape 32x32b, thread t of a warp reaches lane t of the quarter of tensor memory that belongs to its warp.
u32* own_words(const char* instruction, u32 address, int count) {
  check_fenced_after_sync(instruction);
  gather_alike(instruction, address);
  const u32 first_lane = address >> 16, own_first_lane = thread_index() / LANES % 4 * LANES;
  if (first_lane != own_first_lane)
    fault("%s names lane %u, but its warp's lanes begin at %u", instruction, first_lane, own_first_lane);
  machine.thread->tensor.needs_fence_before_sync = true;
  return machine.thread->cta->tensor_memory.words(first_lane + thread_index() % LANES, address & 0xffff, count);
}

void complete_all(std::vector<std::function<void()>>& operations) {
  for (const auto& complete : std::exchange(operations, {})) complete();
}

}  // namespace

void tensor_allocate(u32 slot, u32 columns) {
  if (!gather_alike("tcgen05.alloc", columns)) return;
  Cta& cta = *machine.thread->cta;
  const u32 address = cta.tensor_memory.allocate(columns);
  memcpy(shared_bytes(cta, slot, sizeof address, sizeof address), &address, sizeof address);
}

void tensor_forgo_allocating() {
  if (gather_alike("tcgen05.relinquish_alloc_permit", 0)) machine.thread->cta->tensor_memory.may_allocate = false;
}

void tensor_free(u32 address, u32 columns) {
  check_fenced_after_sync("tcgen05.dealloc");
  if (gather_alike("tcgen05.dealloc", address)) machine.thread->cta->tensor_memory.free(address, columns);
}

void tensor_load(u32 address, void* to, int count) {
  const u32* const from = own_words("tcgen05.ld", address, count);
  const auto complete = [=] { memcpy(to, from, count * sizeof(u32)); };
  if (machine.launch.completion == Completion::EARLY) return complete();
  memset(to, POISON, count * sizeof(u32));
  machine.thread->tensor.loads.emplace_back(complete);
}

void tensor_store(u32 address, const void* from, int count) {
  u32* const to = own_words("tcgen05.st", address, count);
  if (machine.launch.completion == Completion::EARLY) {
    memcpy(to, from, count * sizeof(u32));
    return;
  }
  std::vector<u32> words(count);
  memcpy(words.data(), from, count * sizeof(u32));
  memset(to, POISON, count * sizeof(u32));
  machine.thread->tensor.stores.emplace_back([=] { std::copy(words.begin(), words.end(), to); });
}

void tensor_wait_loads() {
  gather_alike("tcgen05.wait::ld", 0);
  complete_all(machine.thread->tensor.loads);
}

void tensor_wait_stores() {
  gather_alike("tcgen05.wait::st", 0);
  complete_all(machine.thread->tensor.stores);
}

// The manual orders only products that share a shape and an accumulator. But NVIDIA's own attention kernels let a
// product overwrite the A operand of the one before it, so here all of a CTA's products run in order.
void tensor_commit(u32 barrier) {
  Cta& cta = *machine.thread->cta;
  TensorMemory& memory = cta.tensor_memory;
  memory.open_products.emplace_back([&cta, barrier] { barrier_complete_arrival(cta, barrier); });
  if (machine.launch.completion == Completion::EARLY) return complete_all(memory.open_products), maybe_preempt();
  memory.committed_products.push_back(std::exchange(memory.open_products, {}));
  machine.pending_loads.emplace_back([&memory] {
    complete_all(memory.committed_products.front());
    memory.committed_products.pop_front();
  });
}

void tensor_fence_before_sync() { machine.thread->tensor.needs_fence_before_sync = false; }
void tensor_fence_after_sync() { machine.thread->tensor.needs_fence_after_sync = false; }

void note_arrival() {
  if (machine.thread->tensor.needs_fence_before_sync && machine.launch.checks_tensor_fences)
    fault("the thread arrives at a barrier with no tcgen05.fence since it used tensor memory");
}

void note_wait() { machine.thread->tensor.needs_fence_after_sync = true; }

void check_fenced_after_sync(const char* instruction) {
  if (machine.thread->tensor.needs_fence_after_sync && machine.launch.checks_tensor_fences)
    fault("%s has no tcgen05.fence between it and the last barrier", instruction);
}

}  // namespace emulator
