// Emulates named barriers (bar.sync, bar.arrive) and mbarriers.
#include <utility>

#include "machine.h"

namespace emulator {

namespace {

MemoryBarrier& barrier_at(Cta& cta, u32 address) {
  const auto found = cta.memory_barriers.find(address);
  if (found == cta.memory_barriers.end()) fault("the mbarrier at %u is used before it is initialised", address);
  return found->second;
}

void end_phase_if_complete(MemoryBarrier& barrier, u32 address) {
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  if (!barrier.observed) fault("the mbarrier at %u ended two phases with no wait between them", address);
  barrier.missing_arrivals = barrier.arrivals;
  barrier.observed = false;
  barrier.phase++;
}

void count_arrival(Cta& cta, u32 address, u32 expected_bytes) {
  MemoryBarrier& barrier = barrier_at(cta, address);
  if (!barrier.missing_arrivals) fault("the mbarrier at %u has more arrivals than it was initialised for", address);
  barrier.missing_arrivals--;
  barrier.missing_bytes += expected_bytes;
  end_phase_if_complete(barrier, address);
}

void arrive(Cta& cta, u32 address, u32 expected_bytes) {
  note_arrival();
  count_arrival(cta, address, expected_bytes);
  maybe_preempt();
}

}  // namespace

void sync_cta() { named_barrier(0, machine.launch.threads, true); }

void named_barrier(int name, int threads, bool waits) {
  if (name < 0 || name > 15) fault("there is no named barrier %d", name);
  NamedBarrier& barrier = machine.thread->cta->named_barriers[name];
  u32 generation = 0;
  note_arrival();
  if (gather("bar", &generation)) {
    const u64 warp = u64{1} << thread_index() / LANES;
    if (barrier.warps & warp) fault("the warp arrived twice at named barrier %d before it opened", name);
    for (int lane = 0; lane < LANES; lane++) operand_of<u32>(lane) = barrier.generation;
    count_chunk_accesses(*machine.thread->warp);
    barrier.warps |= warp;
    if (__builtin_popcountll(barrier.warps) * LANES == threads) barrier = {0, barrier.generation + 1};
    disperse();
    maybe_preempt();
  }
  if (waits) block({&barrier.generation, generation, "named barrier", name}), note_wait();
}

void barrier_init(u32 address, u32 arrivals) {
  shared_bytes(*machine.thread->cta, address, 8, 8);
  machine.thread->cta->memory_barriers[address] = {arrivals, arrivals};
  maybe_preempt();
}

void barrier_arrive(u32 address, u32 expected_bytes) { arrive(*machine.thread->cta, address, expected_bytes); }
void barrier_arrive_at_partner(u32 address) { arrive(partner(), address, 0); }

// Makes the mbarrier wait for the thread's pending cp.async copies, which together count as one expected byte.
void barrier_expect_copies(u32 address) {
  Thread& thread = *machine.thread;
  if (thread.pending_copies.empty()) return;
  MemoryBarrier& barrier = barrier_at(*thread.cta, address);
  barrier.missing_bytes++, barrier.phase_after_copies = barrier.phase + 1;
  thread.cta->pending_loads++;
  machine.pending_loads.emplace_back([copies = std::exchange(thread.pending_copies, {}), cta = thread.cta, address] {
    for (const auto& complete : copies) complete();
    cta->pending_loads--;
    barrier_complete_bytes(*cta, address, 1);
  });
}

void barrier_complete_arrival(Cta& cta, u32 address) { count_arrival(cta, address, 0); }

void barrier_complete_bytes(Cta& cta, u32 address, u32 bytes) {
  MemoryBarrier& barrier = barrier_at(cta, address);
  barrier.missing_bytes -= bytes;
  end_phase_if_complete(barrier, address);
}

// A waiter that sleeps through two phases sees its parity again, and goes on waiting, as on the GPU.
void barrier_wait(u32 address, u32 parity) {
  MemoryBarrier& barrier = barrier_at(*machine.thread->cta, address);
  while (barrier.phase % 2 == parity) {
    block({&barrier.phase, barrier.phase, "the mbarrier at shared address", static_cast<int>(address)});
  }
  barrier.observed = true;
  machine.thread->tensor.needs_proxy_fence |= barrier.phase == barrier.phase_after_copies;
  note_wait();
}

}  // namespace emulator
