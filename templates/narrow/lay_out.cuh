// Rewrites V as laid.cuh describes. A CTA takes a block, and a thread turns one word of each of a strip's keys.
#pragma once

#include "laid.cuh"
#include "stretch.cuh"

DEVICE void lay_out_codes(const LayOutArguments& args, const UsedRows& keys, int first_key, int head,
                          LaidBlock& block) {
  constexpr int BITS = ValueFormat::BITS, PER_WORD = 32 / BITS, WORDS = V_HEAD_DIM / PER_WORD, STRIP = LaidBlock::STRIP;
  NO_UNROLL
  for (int item = thread_index(); item < LaidBlock::STRIPS * WORDS; item += ROW_KERNEL_THREADS) {
    const int strip = item / WORDS, word = item % WORDS;
    u32 held[STRIP];
    UNROLL
    for (int i = 0; i < STRIP; i++) {
      const int key = first_key + strip * STRIP + ValueWeights<TILE_KV>::key_at(i);
      const u16* const row = args.v.first_row(keys.span, head) + key * args.v.token_stride;
      held[i] = load_global_if(reinterpret_cast<const int*>(row) + word, keys.has(key), 0);
    }
    UNROLL
    for (int c = 0; c < PER_WORD; c++) {
      Chunk chunk = {};
      UNROLL
      for (int i = 0; i < STRIP; i++) {
        chunk.word[i / PER_WORD] |= (held[i] >> c * BITS & ((1 << BITS) - 1)) << i % PER_WORD * BITS;
      }
      store_global(block.codes(strip, word * PER_WORD + c), chunk);
    }
  }
}

template <class Format, class AnyArguments>
DEVICE void lay_out_scales(const AnyArguments& args, const UsedRows& keys, int first_key, int head, LaidBlock& block) {
  const Scales scales = {args.v_scales, args.tiled_scales != 0};
  NO_UNROLL
  for (int item = thread_index(); item < LaidBlock::SCALE_WORDS * V_HEAD_DIM; item += ROW_KERNEL_THREADS) {
    const int word = item / V_HEAD_DIM, channel = item % V_HEAD_DIM;
    u32 bytes = 0;
    UNROLL
    for (int i = 0; i < 4; i++) {
      const int key = first_key + (4 * word + i) * Format::BLOCK;
      if (key + Format::BLOCK <= keys.first || key >= keys.end) continue;
      const u8* const row =
          scales.of_block(keys.span.batch, block_of_key<Format::BLOCK>(keys.span, keys.sequence, key), head);
      bytes |= u32{row[scales.to_channel(channel)]} << 8 * i;
    }
    *block.scales(word, channel) = bytes;
  }
}

template <class Format>
DEVICE void lay_out_blocks(const LayOutArguments& args) {
  each_stretch<TILE_KV, ROW_KERNEL_THREADS>(args, true, args.kv_heads, [&](const UsedRows& keys, int first, int head) {
    LaidBlock& block = *laid_block(args.laid, keys.span, keys.sequence, first, head);
    lay_out_codes(args, keys, first, head, block);
    if constexpr (Format::BLOCK > 0) lay_out_scales<Format>(args, keys, first, head, block);
  });
}

extern "C" __global__ void __launch_bounds__(ROW_KERNEL_THREADS) lay_out(const LayOutArguments args) {
  join_stream();
  lay_out_blocks<ValueFormat>(args);
}
