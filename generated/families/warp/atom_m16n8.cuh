// This is the atom (the code that loads fragments and issues MMAs) for Turing and later. Operands come by ldmatrix. A
// warp's rows form SLABS groups of 16, the height of one MMA.
#pragma once

#include "../../core/fragment.cuh"
#include "../../ptx/matrix.cuh"
#include "../../ptx/mma.cuh"
#include "tile.cuh"

DEVICE int swizzle(int row) { return row & 7; }

// Turing computes an MMA of depth 16 as two of depth 8.
struct MmaM16N8K8 {
  DEVICE static void add(float* d, const u32* a, const u32* b) {
    mma_m16n8k8(d, a, b[0]);
    mma_m16n8k8(d, a + 2, b[1]);
  }
};

// A fragment's address follows from the lane's index. The compiler keeps such addresses in registers from block to
// block, and spills them where registers are short. OpaqueLane hides the index from NVVM, so that each block computes
// the addresses again. ptxas may still move them out of the loop; ShuffledLane prevents that too, but costs a shuffle.
struct PlainLane {
  DEVICE static int index() { return lane_index(); }
};
struct OpaqueLane {
  DEVICE static int index() { return static_cast<int>(opaque(lane_index())); }
};
struct ShuffledLane {
  DEVICE static int index() { return shuffle(lane_index(), lane_index()) & 31; }
};

// With HOLDS_QUERIES, Q's fragments stay in registers for the whole tile; otherwise each block loads them again.
// Q K' finishes the scores of RUN_KEYS keys before it begins the next ones, so that their exponentials can start.
template <int WARP_ROWS, int TILE_KV, int HEAD_DIM, int V_HEAD_DIM, class Mma, bool HOLDS_QUERIES,
          class Weight = Element, class Lane = PlainLane, int RUN_KEYS = TILE_KV>
class M16N8Atom {
  static constexpr int SLABS = WARP_ROWS / 16;
  static constexpr int STEPS = (HEAD_DIM + 15) / 16;

 public:
  using Scores = Fragment<TILE_KV, SLABS>;
  using Weights = PackedFragment<Weight, TILE_KV, SLABS>;
  using Outputs = Fragment<V_HEAD_DIM, SLABS>;

  template <class Q>
  DEVICE void begin_tile(Q& q, int first_row) {
    UNROLL
    for (int step = 0; step < (HOLDS_QUERIES ? STEPS : 0); step++) load_queries(q, first_row, step, lane_index());
  }

  template <class Q, class K>
  DEVICE void multiply_scores(Scores& scores, Q& q, int first_row, K& k) {
    multiply_by(scores, q, first_row, k,
                [](float* d, const u32* a, const u32* b, int, int, int) { Mma::add(d, a, b); });
  }

  // Computes S = Q K', and calls add(d, a, b, step, slab, key) to issue each MMA.
  template <class Q, class K, class Add>
  DEVICE void multiply_by(Scores& scores, Q& q, int first_row, K& k, Add add) {
    const int lane = Lane::index();
    UNROLL
    for (float& score : scores.value) score = 0.f;
    UNROLL
    for (int run = 0; run < TILE_KV; run += RUN_KEYS) {
      UNROLL
      for (int step = 0; step < STEPS; step++) {
        if (!HOLDS_QUERIES) load_queries(q, first_row, step, lane);
        UNROLL
        for (int key = run; key < min(run + RUN_KEYS, TILE_KV); key += 16) {
          u32 b[4];
          load_matrices(b, k.chunk(lane % 8 + lane / 16 * 8, lane / 8 % 2, key, 2 * step));
          UNROLL
          for (int slab = 0; slab < SLABS; slab++) {
            add(scores.columns(slab, key), queries[step][slab], b, step, slab, key);
            add(scores.columns(slab, key + 8), queries[step][slab], b + 2, step, slab, key + 8);
          }
        }
      }
    }
  }

  template <class V>
  DEVICE static void add_outputs(Outputs& outputs, const Weights& weights, V& v) {
    const int lane = Lane::index();
    UNROLL
    for (int key = 0; key < TILE_KV; key += 16) {
      UNROLL
      for (int channel = 0; channel < V_HEAD_DIM; channel += 16) {
        u32 b[4];
        load_matrices_transposed(b, v.chunk(lane % 16, lane / 16, key, channel / 8));
        UNROLL
        for (int slab = 0; slab < SLABS; slab++) {
          const u32* const a = &weights.pair[(slab * TILE_KV + key) / 4];
          Mma::add(outputs.columns(slab, channel), a, b);
          if (channel + 8 < V_HEAD_DIM) Mma::add(outputs.columns(slab, channel + 8), a, b + 2);
        }
      }
    }
  }

 private:
  u32 queries[STEPS][SLABS][4];

  template <class Q>
  DEVICE void load_queries(Q& q, int first_row, int step, int lane) {
    UNROLL
    for (int slab = 0; slab < SLABS; slab++) {
      load_matrices(queries[step][slab], q.chunk(first_row + lane % 16, lane / 16, 16 * slab, 2 * step));
    }
  }
};
