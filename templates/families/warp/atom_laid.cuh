// This file has the atom for P V in a narrow dtype, and the Loader of its blocks of V. V is "laid out": an earlier
// launch has transposed it block by block, as narrow/laid.cuh describes.
#pragma once

#include "../../narrow/laid.cuh"
#include "../../ptx/matrix.cuh"
#include "atom_m16n8.cuh"
#include "source.cuh"

struct LaidSource {
  const Strided<u16>& laid;
  Span keys;
  int sequence, kv_head;
};

class LaidLoader : public Loader<LaidBlock, 64> {
 public:
  using Loader::Loader;

  DEVICE void fetch(const LaidSource& from, int first_key) {
    LaidBlock* const block = laid_block(from.laid, from.keys, from.sequence, first_key, from.kv_head);
    Loader::fetch(Source({reinterpret_cast<u16*>(block), 0, 64, 0}, {0, 0, LaidBlock::ROWS}, 0), 0);
  }
};

// The instruction Mma is used only for a V without block scales. SLABS counts a warp's groups of 16 rows.
template <class Format, int SLABS, class Mma>
struct LaidAtom {
  using Weights = ValueWeights<TILE_KV, SLABS>;
  using Outputs = Fragment<V_HEAD_DIM, SLABS>;

  DEVICE static void add_outputs(Outputs& outputs, const Weights& weights, LaidBlock& v) {
    const int lane = OpaqueLane::index();
    UNROLL
    for (int channel = 0; channel < V_HEAD_DIM; channel += 16) {
      if (channel % 32 == 0) sync_warp();  // or ptxas loads more of V than the registers hold
      Fragment<16, SLABS> product = {};
      UNROLL
      for (int step = 0; step < STEPS; step++) {
        u32 b[4];
        load_matrices(b, v.codes(2 * step + lane / 8 % 2, channel + lane / 16 * 8 + lane % 8));
        UNROLL
        for (int i = 0; i < 2 * SLABS; i++) {
          multiply(product.columns(i / 2, i % 2 * 8), weights, i / 2 * STEPS + step, b + i % 2 * 2, v, step,
                   channel + i % 2 * 8);
        }
      }
      UNROLL
      for (int i = 0; i < product.COUNT; i++) {
        float& output = outputs.columns(i / 8, channel)[i % 8];
        output = fmaf(product.value[i], weights.gain[product.row_of(i)], output);
      }
    }
  }

 private:
  static constexpr int STEPS = LaidBlock::STRIPS / 2;

  // For a block-scaled V, lane 4g + t supplies the scales of channel g + 8t of every 32.
  DEVICE static void multiply(float* d, const Weights& weights, int at, const u32* b, LaidBlock& v, int step,
                              int channel) {
    const u32* const a = &weights.word[4 * at];
    if constexpr (Format::BLOCK == 0) {
      Mma::add(d, a, b);
    } else {
      const int block = step * 2 * LaidBlock::STRIP / Format::BLOCK;
      const u32 v_scales = *v.scales(block / 4, channel / 32 * 32 + lane_index() / 4 + lane_index() % 4 * 8);
      ScaledMma<Format, Format>::add(d, a, b, weights.scales_of(at), v_scales, block % 4, channel / 8 % 4);
    }
  }
};
