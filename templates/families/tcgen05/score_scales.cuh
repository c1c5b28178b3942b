// Brings the block scales of some tokens of Q or K from global to tensor memory. Each warp's quarter of tensor memory
// must hold them all, so every warp loads them all: lane t takes tokens t, t + 32, and so on.
#pragma once

#include "../../narrow/scales.cuh"
#include "products.cuh"

template <int TOKENS>
class ScoreScales {
 public:
  DEVICE ScoreScales(const Arguments& args, const Strided<u8>& tensor, const Span& span, int first_token, int head) {
    const Scales scales = {tensor, args.tiled_scales != 0};
    UNROLL
    for (int i = 0; i < TOKENS / 32; i++) {
      const int token = first_token + 32 * i + lane_index();
      const u8* const row = scales.of_token(span.batch, span.start + token, head);
      UNROLL
      for (int word = 0; word < SCORE_SCALE_WORDS; word++)
        words[word][i] = load_word(row + scales.to_block(4 * word), BLOCKS - 4 * word, span.has(token));
    }
  }

  // address_of(word) says where each word of scales goes.
  template <class AddressOf>
  DEVICE void store(AddressOf address_of) const {
    UNROLL
    for (int word = 0; word < SCORE_SCALE_WORDS; word++) tensor_store(address_of(word), words[word]);
  }

 private:
  static constexpr int BLOCKS = HEAD_DIM / KeyFormat::BLOCK;

  u32 words[SCORE_SCALE_WORDS][4] = {};

  // A token's scales are aligned to words only if they fill whole words.
  DEVICE static u32 load_word(const u8* first, int count, bool exists) {
    if (BLOCKS % 4 == 0) return load_global_if(reinterpret_cast<const int*>(first), exists, 0);
    u32 word = 0;
    UNROLL
    for (int i = 0; i < min(count, 4); i++) word |= exists ? u32{first[i]} << 8 * i : 0;
    return word;
  }
};
