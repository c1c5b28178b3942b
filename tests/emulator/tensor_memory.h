// The state of tensor memory, and of the tcgen05 instructions that use it.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <vector>

#include "include/instructions.h"

namespace emulator {

// A CTA's tensor memory has 128 lanes of 512 columns of 32 bits. An address is lane << 16 | column.
class TensorMemory {
 public:
  static constexpr u32 HEIGHT = 128, WIDTH = 512;

  u32 allocate(u32 columns);
  void free(u32 address, u32 columns);
  bool is_allocated() const { return !allocations.empty(); }

  // Returns a host pointer to `count` columns of a lane, after checking that they are allocated.
  u32* words(u32 lane, u32 column, u32 count);

  bool may_allocate = true;

  // The products that have been issued but have not run. They run in order, each group when its commit completes.
  std::vector<std::function<void()>> open_products;
  std::list<std::vector<std::function<void()>>> committed_products;

 private:
  std::vector<u32> cells;
  std::map<u32, u32> allocations;  // the count of columns, by the first
};

// What a thread must yet wait for, or fence.
struct TensorAccesses {
  std::vector<std::function<void()>> loads, stores;
  bool needs_fence_before_sync = false, needs_fence_after_sync = false;
  bool needs_proxy_fence = false;  // it has waited for cp.async, whose writes the tensor cores cannot see yet
};

// The barriers call these two when the running thread arrives, and when it has waited.
void note_arrival();
void note_wait();

// Faults if the running thread has waited at a barrier, and has not fenced since.
void check_fenced_after_sync(const char* instruction);

}  // namespace emulator
