// The "relay" is how the fused backward gets dQ. Each warp leaves its keys' dS in shared memory. After a barrier the
// warps share out dQ = dS K over the whole tile of keys, and add it atomically to the FP32 sums in global memory.
#pragma once

#include "../../backward/query_sums.cuh"
#include "atom_m16n8.cuh"

// SeenKeys gives a Loader the rows of K or V. A key that no query sees has a null row, which loads as zeros.
template <class Sweep>
struct SeenKeys {
  const Arguments& args;
  const Work& work;
  const Strided<u16>& tensor;

  DEVICE const u16* row(int key) const {
    const u16* const first = tensor.first_row(work.sequence.keys(args), work.kv_head);
    return is_seen_by_any<Sweep>(args, work, key) ? first + key * tensor.token_stride : nullptr;
  }
};

// IS_TIGHT is for kernels that are short of registers: write() then computes its shared memory addresses for each
// block. Otherwise the compiler keeps them in registers from one block to the next.
template <class Sweep, class Mma, bool IS_TIGHT>
class Relay {
 public:
  template <class DScores>
  DEVICE void write(int first_row, const DScores& d_scores, bool sees) {
    using Scores = Fragment<BLOCK, sizeof(DScores) / BLOCK>;
    u32 offset = buffer.offset_of(first_row + Scores::row(0), 0) + 2 * Scores::first_column();
    if (IS_TIGHT) offset = opaque(offset);
    UNROLL
    for (int i = 0; i < Scores::COUNT; i += 2) {
      char* const pair = buffer.at(offset, 8 * Scores::row_of(i), Scores::column_of(i) / 8);
      store_shared(pair, sees ? d_scores.pair[i / 2] : 0u);
    }
  }

  // Reads what write() left for these rows. Paired warps pass P this way, before it becomes dS.
  template <class Weights>
  DEVICE void read(int first_row, Weights& weights) {
    const int lane = OpaqueLane::index();
    UNROLL
    for (int i = 0; i < int{sizeof(Weights)} / 16; i++) {
      u32 pairs[4];
      load_matrices(pairs, buffer.chunk(first_row + lane % 16, lane / 16, 16 * i / BLOCK * 16, 16 * i % BLOCK / 8));
      UNROLL
      for (int j = 0; j < 4; j++) weights.pair[4 * i + j] = pairs[j];
    }
  }

  template <class K>
  DEVICE void add_block(const QuerySums& sums, int first_query, K& k, int warp) {
    NO_UNROLL
    for (u32 part = warp; part < BLOCK / PART_ROWS * ROW_PARTS; part += WARPS) {
      const u32 query = part / ROW_PARTS * PART_ROWS, channel = part % ROW_PARTS * PART_DIM;
      sums.add(multiply(k, query, channel), first_query + query, channel);
    }
  }

 private:
  static constexpr int BLOCK = Sweep::BLOCK, WARPS = THREADS / 32;
  // A warp computes one part of dQ at a time. Square parts read the least shared memory, so parts are 32 x 32 if every
  // warp then has one, and else 16 x 32.
  static constexpr int PART_DIM = 32, ROW_PARTS = (SUM_DIM + PART_DIM - 1) / PART_DIM;
  static constexpr int SLABS = BLOCK % 32 == 0 && BLOCK / 32 * ROW_PARTS >= WARPS ? 2 : 1, PART_ROWS = 16 * SLABS;

  Tile<Sweep::ADDS_Q ? Sweep::TILE : 1, BLOCK> buffer;  // dS, with a row for each key

  template <class K>
  DEVICE Fragment<PART_DIM, SLABS> multiply(K& k, u32 query, u32 channel) {
    const int lane = lane_index();
    Fragment<PART_DIM, SLABS> d_q = {};
    UNROLL_BY(IS_CROWDED ? 1 : Sweep::TILE / 16)
    for (int key = 0; key < Sweep::TILE; key += 16) {
      u32 a[SLABS][4], b[4];
      UNROLL
      for (int slab = 0; slab < SLABS; slab++) {
        const char* const chunk = buffer.chunk(lane % 8 + lane / 16 * 8, query / 8 % 8 + lane / 8 % 2, key, 2 * slab);
        load_matrices_transposed(a[slab], chunk + query / 64 * sizeof(buffer.panel[0]));
      }
      UNROLL
      for (int column = 0; column < PART_DIM; column += 16) {
        const char* const chunk = k.chunk(lane % 16, channel / 8 % 8 + lane / 16, key, column / 8);
        load_matrices_transposed(b, chunk + channel / 64 * sizeof(k.panel[0]));
        UNROLL
        for (int slab = 0; slab < SLABS; slab++) {
          Mma::add(d_q.columns(slab, column), a[slab], b);
          Mma::add(d_q.columns(slab, column + 8), a[slab], b + 2);
        }
      }
    }
    return d_q;
  }
};
