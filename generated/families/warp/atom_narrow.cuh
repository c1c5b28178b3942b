// These atoms multiply narrow dtypes (8 bits or fewer) without unpacking them. In shared memory, 32 bytes of a row of Q
// or K make one MMA step, as they do with 16-bit elements, so an M16N8Atom with another Mma serves for Q K'. This file
// adds what that atom lacks.
#pragma once

#include "../../narrow/formats.cuh"
#include "../../narrow/scales.cuh"
#include "atom_m16n8.cuh"

// Turing computes a 16 x 8 MMA on integers as four 8 x 8 ones of half the depth.
template <class Format>
struct QuarteredMma {
  DEVICE static void add(float* d, const u32* a, const u32* b) {
    UNROLL
    for (int i = 0; i < 4; i++) mma_m8n8<Format>(d + i % 2 * 2, a[i], b[i / 2]);
  }
};

// This MMA uses the block-scaled instruction with scales of 1. On GPUs that have that instruction, it is twice as fast
// as the plain one.
template <class A, class B>
struct UnitScaledMma {
  DEVICE static void add(float* d, const u32* a, const u32* b) { ScaledMma<A, B>::add(d, a, b, 0x7f, 0x7f, 0, 0); }
};

// SplitAtom computes Q K' with one atom, and P V with another.
template <class ForScores, class ForOutputs>
struct SplitAtom : ForScores {
  using Weights = typename ForOutputs::Weights;
  using Outputs = typename ForOutputs::Outputs;

  template <class V>
  DEVICE static void add_outputs(Outputs& outputs, const Weights& weights, V& v) {
    ForOutputs::add_outputs(outputs, weights, v);
  }
};

// ScaledAtom computes Q K' with block scales, which come straight from global memory. Lane 4g + t has the scales of row
// g + 8 (t % 2) of every 16 rows, and of key g + 8t of every 32.
template <class Format, class Unscaled>
class ScaledAtom : public Unscaled {
  static constexpr int SLABS = Unscaled::Scores::ROWS / 2, RUNS = (TILE_KV + 31) / 32;
  static constexpr int BLOCKS = HEAD_DIM / Format::BLOCK, WORDS = (BLOCKS + 3) / 4;

 public:
  DEVICE void load_query_scales(const Arguments& args, const Work& work, int first_query) {
    const Span queries = work.sequence.queries(args);
    UNROLL
    for (int slab = 0; slab < SLABS; slab++) {
      const int query = first_query + 16 * slab + lane_index() / 4 + lane_index() % 2 * 8;
      load(q_scales[slab], {args.q_scales, args.tiled_scales != 0}, queries, query, work.head);
    }
  }

  DEVICE void load_key_scales(const Arguments& args, const Work& work, int first_key) {
    UNROLL
    for (int run = 0; run < RUNS; run++) {
      const int key = first_key + 32 * run + lane_index() / 4 + lane_index() % 4 * 8;
      load(k_scales[run], {args.k_scales, args.tiled_scales != 0}, work.sequence.keys(args), key, work.kv_head);
    }
  }

  template <class Q, class K>
  DEVICE void multiply_scores(typename Unscaled::Scores& scores, Q& q, int first_row, K& k) {
    Unscaled::multiply_by(scores, q, first_row, k,
                          [&](float* d, const u32* a, const u32* b, int step, int slab, int key) {
                            const int block = step * 256 / Format::BITS / Format::BLOCK, word = block / 4;
                            ScaledMma<Format, Format>::add(d, a, b, q_scales[slab][word], k_scales[key / 32][word],
                                                           block % 4, key / 8 % 4);
                          });
  }

 private:
  u32 q_scales[SLABS][WORDS], k_scales[RUNS][WORDS];

  DEVICE static void load(u32 (&words)[WORDS], const Scales& scales, const Span& span, int token, int head) {
    const u8* const row = scales.of_token(span.batch, span.start + token, head);
    UNROLL
    for (int word = 0; word < WORDS; word++) {
      const u8* const first = row + scales.to_block(4 * word);
      words[word] = BLOCKS % 4 ? 0 : load_global_if(reinterpret_cast<const int*>(first), span.has(token), 0);
      UNROLL
      for (int i = 0; i < (BLOCKS % 4 ? min(BLOCKS - 4 * word, 4) : 0); i++) {
        words[word] |= span.has(token) ? u32{first[i]} << 8 * i : 0;
      }
    }
  }
};
