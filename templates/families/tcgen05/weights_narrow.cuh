// The Weights (see weights_half.cuh) for a narrow V. They are E4M3, or NVFP4 beside an NVFP4 V, and their keys are in
// the order in which V is laid out. With a block-scaled V, this also writes the scales of both to tensor memory.
#pragma once

#include "../../narrow/laid.cuh"
#include "products.cuh"

class Weights {
  using Order = ValueWeights<TILE_KV>;

 public:
  static constexpr int RUN = VALUE_STEP_KEYS;
  static constexpr float TOP_LOG2 = Order::TOP_LOG2, TOP = Order::TOP, UNIT = Order::UNIT;

  // Every warp needs the scales of all of V's channels, and lane t takes channels t, t + 32, and so on.
  DEVICE Weights(const Arguments& args, const Work& work, int first_key) {
    LaidBlock& v = *laid_block(args.laid, work.sequence.keys(args), work.sequence.batch, first_key, work.kv_head);
    UNROLL
    for (int i = 0; i < 4 * LaidBlock::SCALE_WORDS; i++) {
      const int* const word = reinterpret_cast<const int*>(v.scales(i / 4, i % 4 * 32 + lane_index()));
      value_scales[i / 4][i % 4] = i % 4 * 32 < V_HEAD_DIM ? load_global_if(word, true, 0) : 0;
    }
  }

  DEVICE void store(Shared& shared, const Columns& columns, const float* run, int key) const {
    const int step = key / RUN, word = step / steps_in_word(VALUE_KIND);
    u32 codes[8], scales[4];
    if constexpr (VALUE_KIND == TensorKind::NVFP4) {
      gather_scales(shared, word, pack_fp4(run, codes), scales);
    } else {
      UNROLL
      for (int i = 0; i < 8; i++) codes[i] = pack<E4m3>(run, 4 * i, 1.f);
      UNROLL
      for (u32& four : scales) four = Fp8Weights<TILE_KV>::scales_of(step);
    }
    tensor_store(columns.weights(key), codes);
    if (LaidBlock::SCALE_WORDS == 0 || step % steps_in_word(VALUE_KIND)) return;
    tensor_store(columns.weight_scales(word), scales);
    tensor_store(columns.value_scales(word), value_scales[word]);
  }

 private:
  u32 value_scales[LaidBlock::SCALE_WORDS + 1][4];

  // Returns the four codes from place `first` of a run on.
  template <class Format>
  DEVICE static u32 pack(const float* run, int first, float gain) {
    constexpr int STRIP = LaidBlock::STRIP;
    const auto at = [&](int i) { return run[first / STRIP * STRIP + Order::key_at(first % STRIP + i)] * gain; };
    if constexpr (IS_SAME<Format, Nvfp4>) return pack_four_e2m1(at(0), at(1), at(2), at(3));
    return E4m3::pack(at(0), at(1), at(2), at(3));
  }

  // Scales each group of 16 weights so that its largest is about 6, and returns the four scales.
  DEVICE static u32 pack_fp4(const float* run, u32 (&codes)[8]) {
    float wanted[4] = {};
    UNROLL
    for (int i = 0; i < 64; i += 2) wanted[i / 16] = max_of_three(wanted[i / 16], run[i], run[i + 1]);
    UNROLL
    for (float& scale : wanted) scale = fmaxf(scale * (1.f / Nvfp4::LARGEST), 0x1p-9f);
    const u32 scales = E4m3::pack(wanted[0], wanted[1], wanted[2], wanted[3]);
    UNROLL
    for (int i = 0; i < 8; i++) {
      const float inverse = fast_reciprocal(E4m3::unpack(scales, i / 2));
      codes[i] = pack<Nvfp4>(run, 8 * i, inverse) | pack<Nvfp4>(run, 8 * i + 4, inverse) << 16;
    }
    return scales;
  }

  // Each warp's quarter of tensor memory must hold the scales of all 128 rows, so a half's warps trade theirs. None can
  // write the next block's before all have read these, since the next scores wait for all their weights.
  template <class AnyShared>
  DEVICE static void gather_scales(AnyShared& shared, int word, u32 own, u32 (&scales)[4]) {
    const int half = thread_index() / 128 - 1;
    u32* const rows = shared.weight_scales[half][word];
    rows[thread_index() % 128] = own;
    tensor_fence_before_sync();
    named_sync<128>(FIRST_HALF_BARRIER + half);
    tensor_fence_after_sync();
    UNROLL
    for (int i = 0; i < 4; i++) scales[i] = rows[32 * i + lane_index()];
  }
};
