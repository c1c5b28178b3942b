// The emulated GPU during one launch: its resident CTAs, their warps and threads, and who runs next.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"
#include "include/instructions.h"
#include "tensor_memory.h"

namespace emulator {

constexpr int LANES = 32;
constexpr unsigned char POISON = 0xff;  // a NaN in every dtype

// When asynchronous operations complete. Late completion exposes missing waits, and early completion exposes buffers
// that are reused too soon.
enum class Completion { LATE, EARLY };

struct Launch {
  void (*kernel)(const void* argument);
  const void* argument;
  int ctas, cluster, threads, resident_ctas;
  u32 shared_bytes;
  Completion completion;
  u32 seed;
  bool counts_conflicts;
  bool overlaps;  // a programmatic dependent launch, in which some thread must wait for the previous launch
  bool checks_tensor_fences = true;  // the manual asks for tcgen05.fence, but other compilers' kernels do without
};

// Runs a launch, and returns its error message, or an empty string. One launch runs at a time.
std::string run(const Launch& launch);

// Queues a write that plays unfinished work of the previous launch. It happens only when the next launch can go no
// further without waiting for that one.
void defer_write(std::function<void()> write);

struct Warp;
struct Cta;

// A thread is blocked while *word == value.
struct Wait {
  const u32* word = nullptr;
  u32 value = 0;
  const char* what = "";
  int which = -1;
};

struct Thread {
  Fiber fiber;
  int index = 0;
  Warp* warp = nullptr;
  Cta* cta = nullptr;
  bool done = false;
  Wait wait;
  std::vector<std::function<void()>> pending_stores, pending_copies;
  // Of the pending copies, grouped_copies are in any committed group, and earlier_copies in one before the latest.
  size_t grouped_copies = 0, earlier_copies = 0;
  std::vector<u32> chunk_accesses;  // 16-byte accesses since the last barrier, if conflicts are counted
  TensorAccesses tensor;
};

struct Warp {
  std::array<Thread, LANES> lanes;

  // The warp-wide instruction at which lanes are gathering.
  const char* instruction = nullptr;
  std::array<void*, LANES> operands = {};
  int gathered = 0;
  u32 generation = 0;

  // The rows of shared memory that the warp wrote, and the lanes that have not issued a proxy fence since.
  std::vector<u32> written_rows;
  u32 unfenced_lanes = 0;

  // The range that ldmatrix has read, and the lanes that have not fenced since. Waiting for a wgmma that has used the
  // loaded values also clears the range.
  u32 first_read = ~0U, last_read = 0, unfenced_readers = 0;
  void forget_reads() { first_read = ~0U, last_read = 0; }

  bool wgmma_fenced = false;
  std::vector<std::function<void()>> open_products;
  std::deque<std::vector<std::function<void()>>> committed_products;
  int registers = 0;
};

struct NamedBarrier {
  u64 warps = 0;  // the warps that have arrived
  u32 generation = 0;
};

struct MemoryBarrier {
  u32 arrivals = 0, missing_arrivals = 0;
  long missing_bytes = 0;
  u32 phase = 0;
  u32 phase_after_copies = ~0U;  // the phase that begins when the latest cp.async copies have arrived
  bool observed = true;          // whether a waiter has seen the latest completed phase
};

struct Cta {
  int index = -1;
  int running_threads = 0, pending_loads = 0;
  std::vector<char> shared;
  std::vector<std::unique_ptr<Warp>> warps;
  std::array<NamedBarrier, 16> named_barriers;
  std::map<u32, MemoryBarrier> memory_barriers;
  TensorMemory tensor_memory;

  Cta* partner = nullptr;
  int cluster_waiters = 0;
  u32 cluster_generation = 0;
  bool has_multicast = false;  // since the cluster's last barrier, so its copies into the partner may be in flight
};

struct Machine {
  Launch launch = {};
  std::mt19937 random;
  Fiber scheduler;
  Thread* thread = nullptr;                          // the running thread
  std::vector<std::function<void()>> pending_loads;  // and tcgen05 commits, which also complete at an mbarrier
  u32 lane_order = 0;
  bool awaited_earlier_launch = false;
  std::vector<std::function<void()>> deferred_writes;
  u32 deferred_count = 0;  // the number of deferred writes, as a word that a thread can wait on
  u64 wavefronts = 0, conflicts = 0;
};

extern Machine machine;

// Ends the launch with a message.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

void block(const Wait& wait);

// Sometimes lets other warps run first. It is called where they could overtake this warp, as at a barrier arrival.
void maybe_preempt();

// Waits for the whole warp to reach a warp-wide instruction. Returns true in the last lane to arrive, which may use
// every lane's operand and must then call `disperse`.
bool gather(const char* instruction, void* operand);
void disperse();

template <class Operand>
Operand& operand_of(int lane) {
  return *static_cast<Operand*>(machine.thread->warp->operands[lane]);
}

// Returns a host pointer to the CTA's shared memory, after checking bounds and alignment.
char* shared_bytes(Cta& cta, u32 address, u32 bytes, u32 alignment);

// The address at which a swizzle of `width` bytes, or of 0, puts a byte: PTX ISA, "Swizzling Modes".
inline u32 swizzled(u32 address, u32 width) {
  return width ? address ^ (address >> 7 & (width / 16 - 1)) << 4 : address;
}

// Faults if TMA or wgmma would read what a thread wrote but has not fenced.
void check_fenced(const Cta& cta, u32 address, u32 bytes);

// Counts the bank conflicts of eight lanes' 16-byte accesses. Shared memory serves these in one wavefront, unless two
// different addresses share banks.
void count_wavefront(const std::array<u32, 8>& addresses);

// Counts the bank conflicts of the warp's 16-byte loads and stores since the last call. The n-th accesses of all lanes
// are taken to be one instruction.
void count_chunk_accesses(Warp& warp);

void barrier_complete_bytes(Cta& cta, u32 address, u32 bytes);
void barrier_complete_arrival(Cta& cta, u32 address);

// Begins an asynchronous write to a CTA's shared memory, whose bytes count towards the mbarrier at `barrier`. The
// running CTA must not exit before the write completes.
void begin_load(Cta& cta, u32 to, u32 barrier, u32 bytes, const std::function<void()>& transfer);

// Returns the other CTA in the running CTA's cluster.
Cta& partner();
void open_cluster_barrier_if_due(Cta& cta);

}  // namespace emulator
