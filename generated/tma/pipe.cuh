// The producer-consumer pipeline between a CTA's warps: rings of buffers guarded by mbarriers, and the tile scheduler
// with its queue.
#pragma once

#include "../ptx/tma.cuh"
#include "../work/work.cuh"

// The pair of mbarriers that guards one buffer. The writer waits on `free`, and the readers on `full`.
struct Gate {
  Barrier full, free;

  DEVICE void init(u32 writers, u32 readers) {
    full.init(writers);
    free.init(readers);
  }
};

// A position in a ring of COUNT buffers, like CUTLASS's PipelineState. wait_free waits on the opposite phase, so it
// passes at once on the first lap, when every buffer is empty.
template <int COUNT>
struct Cursor {
  u32 stage = 0, lap = 0;  // `lap` counts trips round the ring modulo 2: the mbarriers' phase parity

  DEVICE void wait_full(Gate (&gates)[COUNT]) const { gates[stage].full.wait(lap); }
  DEVICE void wait_free(Gate (&gates)[COUNT]) const { gates[stage].free.wait(lap ^ 1); }

  DEVICE void advance() {
    if (++stage < COUNT) return;
    stage = 0;
    lap ^= 1;
  }

  // Frees the stage on behalf of this warp. Every reading warp must do so once. Electing a lane takes no register,
  // where ptxas might read the lane's index again in the middle of a turn.
  DEVICE void release(Gate (&gates)[COUNT], bool when = true) const { gates[stage].free.arrive(elect_lane() && when); }
};

// Releases a stage without reading it, for a block that only other warpgroups see.
template <int COUNT>
DEVICE void skip(Cursor<COUNT>& cursor, Gate (&gates)[COUNT]) {
  cursor.wait_full(gates);  // otherwise the release could count towards the previous lap
  sync_warp();
  cursor.release(gates);
  cursor.advance();
}

// Returns the index of the next tile. A CTA (or cluster) starts with the tile of its own index. If tiles cost the same,
// it then strides by the grid's size; if not, it takes the next from an atomic counter. Each of the `count`
// indices increments the counter once, so it has wrapped to 0 when the kernel ends, ready for the next launch.
DEVICE u32 next_work_index(const Arguments& args, u32 index, u32 count) {
  return (cta_count() >> cluster_log2(args)) + (args.counter ? count_up_to(args.counter, count - 1) : index);
}

template <class AnyArguments>
DEVICE u32 next_work_index(const AnyArguments& args, u32 index) {
  return next_work_index(args, index, args.tiles);
}

// This CTA's tiles, in order: one warp posts them, and every other warp reads them. take(n) waits for tile n; peek(n)
// is for a tile already taken. Slots need no `free` barrier. The buffers for a tile's own rows (at most two) and for
// its results keep all warps within four tiles of the latest whose rows are loaded, and at most eleven more are posted.
struct WorkQueue {
  static constexpr u32 SLOTS = 16;

  Work slot[SLOTS];
  Barrier posted[SLOTS];

  DEVICE void post(u32 n, const Work& work, bool writes = true) {
    if (writes) slot[n % SLOTS] = work;
    posted[n % SLOTS].arrive();
  }

  DEVICE const Work& peek(u32 n) const { return slot[n % SLOTS]; }

  DEVICE const Work& take(u32 n) {
    posted[n % SLOTS].wait(n / SLOTS % 2);
    return peek(n);
  }
};
