// dQ in a fused backward: every tile of keys atomically adds its part to FP32 sums in the workspace, and a last launch
// scales and stores them.
//
// The sums are laid out like fragments, so that a warp's atomics cover whole cache lines from any query on. Of each 16
// channels a lane has four values of a row, in runs of SUM_RUN. The layout is [head, group of 8 queries through the
// whole batch, run, query, lane of four, SUM_RUN]. After the sums comes a counter for each KV head of each batch entry.
// With these, the last launch can store the heads that are finished, on the SMs that the sweep has already left.
#pragma once

#include "../core/fragment.cuh"
#include "sweep.cuh"

constexpr int SUM_DIM = (HEAD_DIM + 15) / 16 * 16;

// Whether any query sees this key. dQ = dS K multiplies hidden keys by 0, and a key that no query sees may hold NaN, so
// such a key must load as zeros.
template <class Sweep>
DEVICE bool is_seen_by_any(const Arguments& args, const Work& work, int key) {
  const auto band = band_of<Sweep>(args, work);
  return band.begin(key) < band.end(key) && may_read(args, work, key);
}

constexpr bool COUNTS_TILES = OVERLAPS && !PACKED;

// Reports that a warp has added its part of a tile. Every warp that adds to the sums calls this at the tile's end.
DEVICE void count_tile(const Arguments& args, const Work& work) {
  COUNTS_TILES ? count_warp(&args.tile_counts[work.sequence.batch * args.heads + work.kv_head]) : sync_warp();
}

// The dQ sums of one head of one sequence.
class QuerySums {
 public:
  template <class AnyArguments>
  DEVICE QuerySums(const AnyArguments& args, const Span& queries, int head)
      : first(args.sums + head * args.head_sums + lane_index() % 4 * SUM_RUN),
        start(queries.batch * args.q_len + queries.start),
        count(queries.count) {}

  template <class Part>
  DEVICE void add(const Part& part, int first_query, int first_channel) const {
    each_run<Part>(first_query, first_channel, [&](int i, float* at) {
      const float* const x = &part.value[i];
      if constexpr (SUM_RUN == 4) {
        add_four_atomically(at, x[0], x[1], x[4], x[5]);
      } else {
        add_atomically(at, x[0]);
      }
    });
  }

  template <class Part>
  DEVICE void read(Part& part, int first_query) const {
    each_run<Part>(first_query, 0, [&](int i, const float* at) {
      if constexpr (SUM_RUN == 4) {
        const Chunk chunk = *reinterpret_cast<const Chunk*>(at);
        UNROLL
        for (int j = 0; j < 4; j++) part.value[i + j / 2 * 4 + j % 2] = float_from_bits(chunk.word[j]);
      } else {
        part.value[i] = *at;
      }
    });
  }

  // Zeroes the sums of 16 queries.
  DEVICE void clear(int first_query) const {
    each_run<Fragment<SUM_DIM>>(first_query, 0, [](int /*i*/, float* at) {
      if constexpr (SUM_RUN == 4) {
        store_global(at, Chunk{});
      } else {
        *at = 0.f;
      }
    });
  }

 private:
  float* first;
  u32 start, count;

  // Calls visit(index of a run's first value, the run's address) for each run whose query and channels exist.
  template <class Part, class Visit>
  DEVICE void each_run(int first_query, int first_channel, Visit visit) const {
    UNROLL
    for (int r = 0; r < Part::ROWS; r++) {
      const u32 query = first_query + Part::row(r);
      if (query >= count) continue;
      const u32 token = start + query;
      float* const at = first + u64{token / 8} * (8 * SUM_DIM) + (token % 8 * 4 * SUM_RUN + 8 * first_channel);
      UNROLL
      for (int j = 0; j < Part::WIDTH / 4; j += SUM_RUN) {
        const bool has_channel = SUM_DIM % Part::WIDTH == 0 || first_channel + j / 4 * 16 < SUM_DIM;
        if (has_channel) visit(r / 2 * Part::WIDTH / 2 + r % 2 * 2 + j / 2 * 4 + j % 2, at + 32 * j);
      }
    }
  }
};

// The fused backward's last launch. A warp stores 16 queries of a head at a time. Spinning on a counter cannot
// deadlock, since this launch begins only after all of the sweep's CTAs have begun. If tiles were split, it begins
// beside their join, when the sweep has ended, and full_count is 0.
extern "C" __global__ void __launch_bounds__(ROW_KERNEL_THREADS, 1) store_query_sums(const StoreArguments args) {
  constexpr u32 WARPS = ROW_KERNEL_THREADS / 32;
  COUNTS_TILES ? begin_beside_earlier() : join_stream();
  NO_UNROLL
  for (u32 index = cta_index() * WARPS + thread_index() / 32; index < args.stripes; index += cta_count() * WARPS) {
    const u32 batch_head = index / args.head_stripes, head = batch_head % args.heads;
    const Span queries = {static_cast<int>(batch_head / args.heads), 0, args.q_len};
    const int first_query = index % args.head_stripes * 16;
    if (COUNTS_TILES && args.full_count) await_count(&args.tile_counts[batch_head / args.group], args.full_count);
    Fragment<SUM_DIM> sums = {};
    QuerySums(args, queries, head).read(sums, first_query);
    store_sums<HEAD_DIM>(args.d_q, queries, head, first_query, sums, args.scale, args.accumulates,
                         [](int /*query*/) { return true; });
  }
  if (COUNTS_TILES) end_beside_earlier();
}
