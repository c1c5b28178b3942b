// The emulator's scheduler. It runs one warp, picked at random, for as long as that warp can go on: the greater the
// skew between warps, the sooner a missing barrier shows.
#include "machine.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <stdexcept>

namespace emulator {

Machine machine;

namespace {

std::string failure;

bool can_run(const Thread& thread) {
  return !thread.done && (!thread.wait.word || *thread.wait.word != thread.wait.value);
}

void yield() { machine.thread->fiber.switch_to(machine.scheduler); }

// A warp's lanes take turns in the order of their index XOR machine.lane_order. Returns null if none can run.
Thread* next_lane(Warp& warp, u32 first_turn) {
  for (u32 turn = first_turn; turn < first_turn + LANES; turn++) {
    Thread& thread = warp.lanes[turn % LANES ^ machine.lane_order];
    if (can_run(thread)) return &thread;
  }
  return nullptr;
}

// Switches from a blocked thread straight to the next runnable lane of its warp. Going through the scheduler would take
// twice as many fiber switches, each of them mispredicted.
void yield_to_next_lane() {
  Thread& thread = *machine.thread;
  Thread* const next = next_lane(*thread.warp, (thread.index % LANES ^ machine.lane_order) + 1);
  if (!next) return yield();
  machine.thread = next;
  thread.fiber.switch_to(next->fiber);
}

void check_unused(const TensorMemory& memory) {
  if (!memory.open_products.empty() || !memory.committed_products.empty())
    fault("the CTA ended with tcgen05 products or commits in flight");
  if (memory.is_allocated()) fault("the CTA ended without freeing its tensor memory");
}

void thread_main() {
  machine.launch.kernel(machine.launch.argument);
  Thread& thread = *machine.thread;
  if (!thread.pending_stores.empty()) fault("the thread ended without waiting for its TMA stores");
  if (!thread.pending_copies.empty()) fault("the thread ended without waiting for its cp.async");
  if (!thread.warp->open_products.empty() || !thread.warp->committed_products.empty()) {
    fault("the thread ended without waiting for its wgmma");
  }
  if (!thread.tensor.loads.empty() || !thread.tensor.stores.empty())
    fault("the thread ended without waiting for its tcgen05.ld or tcgen05.st");
  thread.done = true;
  if (--thread.cta->running_threads == 0 && thread.cta->pending_loads) fault("the CTA ended with TMA loads in flight");
  if (!thread.cta->running_threads && thread.cta->has_multicast)
    fault("the CTA ended while its multicasts may be in flight");
  if (!thread.cta->running_threads) check_unused(thread.cta->tensor_memory);
  open_cluster_barrier_if_due(*thread.cta);
  yield_to_next_lane();
}

// Fibers keep their stacks from launch to launch.
void start_cta(Cta& cta, int index) {
  const Launch& launch = machine.launch;
  cta.index = index;
  cta.running_threads = launch.threads;
  cta.pending_loads = cta.cluster_waiters = 0, cta.has_multicast = false;
  cta.shared.assign(launch.shared_bytes, static_cast<char>(POISON));
  cta.named_barriers = {};
  cta.memory_barriers.clear();
  cta.tensor_memory = {};
  cta.warps.resize(launch.threads / LANES);
  int thread_index = 0;
  for (auto& warp : cta.warps) {
    if (!warp) warp = std::make_unique<Warp>();
    warp->gathered = warp->registers = 0;
    warp->unfenced_lanes = 0;
    warp->forget_reads();
    warp->wgmma_fenced = false;
    warp->written_rows.clear();
    warp->open_products.clear();
    warp->committed_products.clear();
    for (Thread& thread : warp->lanes) {
      thread.fiber.restart(thread_main);
      thread.index = thread_index++;
      thread.warp = warp.get();
      thread.cta = &cta;
      thread.done = false;
      thread.wait = {};
      thread.pending_stores.clear();
      thread.pending_copies.clear();
      thread.grouped_copies = thread.earlier_copies = 0;
      thread.chunk_accesses.clear();
      thread.tensor = {};
    }
  }
}

void run_warp(Warp& warp) {
  machine.lane_order = machine.random() % LANES;
  machine.thread = next_lane(warp, 0);
  machine.scheduler.switch_to(machine.thread->fiber);
  machine.thread = nullptr;
}

std::string describe_deadlock(const std::vector<Cta>& ctas) {
  std::string text = "deadlock";
  for (const Cta& cta : ctas) {
    for (size_t w = 0; w < cta.warps.size() && cta.running_threads; w++) {
      const auto& lanes = cta.warps[w]->lanes;
      const auto* stuck = std::find_if(lanes.begin(), lanes.end(), [](const Thread& t) { return !t.done; });
      if (stuck == lanes.end()) continue;
      text += "\n  CTA " + std::to_string(cta.index) + ", warp " + std::to_string(w) + " waits at " + stuck->wait.what;
      if (stuck->wait.which >= 0) text += " " + std::to_string(stuck->wait.which);
    }
  }
  return text;
}

void complete_a_load() {
  auto& loads = machine.pending_loads;
  std::swap(loads[machine.random() % loads.size()], loads.back());
  const auto load = std::move(loads.back());
  loads.pop_back();
  load();
}

void end_earlier_launch() {
  for (const auto& write : machine.deferred_writes) write();
  machine.deferred_writes.clear();
  machine.deferred_count = 0;
}

// Starts a waiting cluster, which may be a single CTA, in each resident slot whose CTAs have all ended.
void start_clusters(std::vector<Cta>& ctas, std::vector<int>& waiting) {
  const int size = machine.launch.cluster;
  for (size_t first = 0; first < ctas.size() && !waiting.empty(); first += size) {
    Cta* const members = &ctas[first];
    if (std::any_of(members, members + size, [](const Cta& cta) { return cta.running_threads; })) continue;
    for (int i = 0; i < size; i++) {
      start_cta(members[i], waiting.back() * size + i);
      members[i].partner = size == 2 ? &members[1 - i] : nullptr;
    }
    waiting.pop_back();
  }
}

void schedule(std::vector<Cta>& ctas) {
  std::vector<int> waiting(machine.launch.ctas / machine.launch.cluster);
  for (size_t i = 0; i < waiting.size(); i++) waiting[i] = static_cast<int>(i);
  std::shuffle(waiting.begin(), waiting.end(), machine.random);

  std::vector<Warp*> ready;
  while (failure.empty()) {
    ready.clear();
    bool any_running = false;
    start_clusters(ctas, waiting);
    for (Cta& cta : ctas) {
      if (!cta.running_threads) continue;
      any_running = true;
      for (auto& warp : cta.warps) {
        if (std::any_of(warp->lanes.begin(), warp->lanes.end(), can_run)) ready.push_back(warp.get());
      }
    }
    if (!any_running) return;
    if (!ready.empty()) {
      run_warp(*ready[machine.random() % ready.size()]);
    } else if (!machine.pending_loads.empty()) {
      complete_a_load();
    } else if (machine.deferred_count) {
      end_earlier_launch();
    } else {
      failure = describe_deadlock(ctas);
    }
  }
}

}  // namespace

std::string run(const Launch& launch) {
  static std::mutex mutex;
  static std::vector<Cta> ctas;
  const std::lock_guard<std::mutex> lock(mutex);
  machine.launch = launch;
  machine.random.seed(launch.seed);
  machine.pending_loads.clear();
  machine.wavefronts = machine.conflicts = 0;
  machine.awaited_earlier_launch = false;
  failure.clear();
  if (!launch.overlaps) end_earlier_launch();
  ctas.resize(std::max(launch.resident_ctas / launch.cluster, 1) * static_cast<size_t>(launch.cluster));
  for (Cta& cta : ctas) cta.running_threads = 0;
  try {
    schedule(ctas);
  } catch (const std::exception& error) {
    failure = error.what();
  }
  if (failure.empty() && launch.overlaps && !machine.awaited_earlier_launch) {
    failure = "the launch overlaps the one before it, but never waits for it";
  }
  if (launch.counts_conflicts)
    fprintf(stderr, "emulator: %llu bank conflicts in %llu wavefronts\n", machine.conflicts, machine.wavefronts);
  return failure;
}

void fault(const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  if (!machine.thread) throw std::runtime_error(text);
  failure = "CTA " + std::to_string(cta_index()) + ", thread " + std::to_string(thread_index()) + ": " + text;
  yield();
  __builtin_unreachable();
}

void block(const Wait& wait) {
  machine.thread->wait = wait;
  if (!can_run(*machine.thread)) yield_to_next_lane();
  machine.thread->wait = {};
}

void maybe_preempt() {
  if (machine.random() % 2) yield();
}

bool gather(const char* instruction, void* operand) {
  Warp& warp = *machine.thread->warp;
  if (warp.gathered && warp.instruction != instruction && strcmp(warp.instruction, instruction) != 0) {
    fault("the warp diverged: this lane is at %s, and another at %s", instruction, warp.instruction);
  }
  warp.instruction = instruction;
  warp.operands[thread_index() % LANES] = operand;
  if (++warp.gathered == LANES) return true;
  block({&warp.generation, warp.generation, instruction});
  return false;
}

void disperse() {
  machine.thread->warp->gathered = 0;
  machine.thread->warp->generation++;
}

void defer_write(std::function<void()> write) {
  machine.deferred_writes.push_back(std::move(write));
  machine.deferred_count++;
}

void await_earlier_launch() {
  machine.awaited_earlier_launch = true;
  if (machine.deferred_count) block({&machine.deferred_count, machine.deferred_count, "the launch before"});
}

// In the emulator the previous launch has already ended, so the counter must have its final value.
void await_count(const u32* counter, u32 count) {
  if (*counter != count) fault("a count of %u is awaited, but it ended at %u", count, *counter);
}

int thread_index() { return machine.thread->index; }
int cta_index() { return machine.thread->cta->index; }
int cta_count() { return machine.launch.ctas; }

}  // namespace emulator
