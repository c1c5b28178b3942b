// O += P V on FP8. Each block's product starts from zero, and is then added to O in FP32; narrow/softmax.cuh says why.
//
// Where the registers hold a product of V's whole width beside the scores, it runs while the softmax begins. Else it
// goes first, before the scores need their registers, and in slices: one is added while the next is made.
#pragma once

#include "../narrow/laid.cuh"
#include "tile.cuh"

class LaidLoad {
 public:
  static constexpr bool TAKES_A_WARP = false;

  DEVICE LaidLoad(const Arguments& args, const Work& work, int first_key)
      : from(laid_block(args.laid, work.sequence.keys(args), work.sequence.batch, first_key, work.kv_head)) {}

  template <class Await>
  DEVICE void into(const Arguments& /*args*/, const Work& /*work*/, LaidBlock& block, Barrier& full,
                   const Strided<u16>& /*laid*/, Await await_buffer) const {
    await_buffer();
    full.arrive_expecting(sizeof(block));
    bulk_load(&block, full, from, sizeof(block));
  }

 private:
  const LaidBlock* from;
};

class ValueProduct {
  static constexpr int SLICES = V_HEAD_DIM / PRODUCT_DIM;
  static constexpr bool GOES_FIRST = SLICES > 1;

 public:
  using Block = LaidBlock;
  using Load = LaidLoad;

  ValueWeights<TILE_KV> weights;
  Fragment<V_HEAD_DIM> outputs;

  DEVICE void begin_tile() { outputs = {}; }

  DEVICE void issue(Block& v, bool /*adds*/) {
    pin(weights.word);
    multiply(v, 0);
    // Until a wait for all products, the assembler gives each its own registers. So there are two to such a wait.
    UNROLL
    for (int slice = 0; GOES_FIRST && slice < SLICES; slice += 2) {
      multiply(v, slice + 1);
      wgmma_wait<1>();
      add(slice);
      wgmma_wait<0>();
      if (slice + 2 < SLICES) multiply(v, slice + 2);
      add(slice + 1);
    }
  }

  DEVICE void collect() {
    if (!GOES_FIRST) add(0);
    pin(weights.word);
  }

 private:
  using Product = Wgmma<ValueFormat, PRODUCT_DIM>;

  Fragment<PRODUCT_DIM> products[GOES_FIRST ? 2 : 1];

  // With no swizzle, the descriptor's two distances are from a strip to the next, and from 8 channels to the next 8.
  DEVICE void multiply(Block& v, int slice) {
    const u32 first = shared_address(&v) / 16 | V_HEAD_DIM << 16;
    const auto at = [&](int step) { return u64{128 / 16} << 32 | (first + 2 * step * V_HEAD_DIM + slice * PRODUCT_DIM); };
    wgmma_fence();
    Product::set_from_e4m3(products[slice % 2].value, weights.word, at(0));
    UNROLL
    for (int i = 1; i < TILE_KV / 32; i++) Product::add_from_e4m3(products[slice % 2].value, &weights.word[4 * i], at(i));
    wgmma_commit();
  }

  DEVICE void add(int slice) {
    Fragment<PRODUCT_DIM>& product = products[slice % 2];
    pin(product.value);
    // This test saves little. But it keeps the assembler from moving the sums to where the scores need the registers.
    if (GOES_FIRST && !any_lane(weights.gain[0] != 0.f || weights.gain[1] != 0.f)) return;
    UNROLL
    for (int i = 0; i < product.COUNT; i++) {
      float& output = outputs.value[slice * product.COUNT + i];
      output = fmaf(product.value[i], weights.gain[product.row_of(i)], output);
    }
  }
};
