// Where each half of a tile keeps its matrices in tensor memory, and the two products that it issues on them.
#pragma once

#include "../../ptx/tcgen05.cuh"

// An MMA takes one "step" of 32 bytes along the summed axis. From tensor memory, that is 8 columns of A.
constexpr int SCORE_STEPS = (QK_COLUMNS + 15) / 16, VALUE_STEP_KEYS = 256 / WEIGHT_BITS;

// The steps that one word of block scales serves. An MXFP8 step takes one of its bytes, and an NVFP4 step all four.
DEVICE constexpr int steps_in_word(TensorKind kind) { return kind == TensorKind::MXFP8 ? 4 : 1; }

// Gives the addresses of one half's matrices. A row of each lies in the lane of its own number. P overwrites the start
// of S, and the scales of P V a later part of it. A word of scales for 128 rows of A, or columns of B, takes 4 columns.
class Columns {
 public:
  static constexpr int OF_OUTPUTS = (V_HEAD_DIM + 31) / 32 * 32, OF_SCALES = 8 * SCORE_SCALE_WORDS;
  static_assert(HALVES * (TILE_KV + OF_OUTPUTS + OF_SCALES) <= TENSOR_COLUMNS);

  DEVICE Columns(u32 allocation, int half) : first(allocation), half(half) {}

  DEVICE u32 scores() const { return first + half * TILE_KV; }
  DEVICE u32 outputs() const { return first + HALVES * TILE_KV + half * OF_OUTPUTS; }
  DEVICE u32 weights(int key) const { return scores() + key * WEIGHT_BITS / 32; }

  DEVICE u32 query_scales(int word) const {
    return first + HALVES * (TILE_KV + OF_OUTPUTS) + half * OF_SCALES + 8 * word;
  }
  DEVICE u32 key_scales(int word) const { return query_scales(word) + 4; }
  DEVICE u32 weight_scales(int word) const { return scores() + TILE_KV / 2 + 8 * word; }
  DEVICE u32 value_scales(int word) const { return weight_scales(word) + 4; }

 private:
  u32 first;
  int half;
};

// Returns the instruction descriptor for one step of a product with 128 rows, `n` columns and FP32 accumulators. The
// types are the manual's codes for the operands' dtypes.
DEVICE constexpr u32 instruction(TensorKind kind, u32 a_type, u32 b_type, u32 n, bool b_is_transposed, u32 step) {
  const u32 shape = a_type << 7 | b_type << 10 | u32{b_is_transposed} << 16 | n / 8 << 17 | 128 / 16 << 24;
  const u32 byte = step % 4;  // of each word of scales
  if (kind == TensorKind::MXFP8) return shape | byte << 4 | 1 << 23 | byte << 29;
  return kind == TensorKind::NVFP4 ? shape : shape | 1 << 4;
}

// Returns the descriptor of a matrix that begins `offset` bytes into a buffer of shared memory. Groups of 8 rows follow
// each other, and `pitch` is the distance between panels, or between the strips of a matrix with no swizzle.
DEVICE u64 matrix(const void* buffer, u32 offset, u32 pitch, bool is_swizzled = true) {
  const u32 high = 1 << 14 | (is_swizzled ? 2 << 29 | 1024 / 16 : 128 / 16);
  return u64{high} << 32 | (shared_address(buffer) % 0x40000 / 16 + offset / 16 + (pitch / 16 << 16));
}

// Returns the descriptor for one step along the rows of a tile of Q or K.
template <int ROWS, int COLUMNS>
DEVICE u64 step_of(const Tile<ROWS, COLUMNS>& tile, int step) {
  return matrix(&tile, step / 4 * tile.PANEL_BYTES + step % 4 * 32, 16);
}

// Starts S = Q K'.
DEVICE void multiply_scores(const Columns& columns, const Tile<128, QK_COLUMNS>& q, const KeyBlock& k) {
  UNROLL
  for (int step = 0; step < SCORE_STEPS; step++) {
    const int word = step / steps_in_word(SCORE_KIND);
    tensor_multiply<SCORE_KIND>(columns.scores(), step_of(q, step), step_of(k, step),
                                instruction(SCORE_KIND, KEY_TYPE, KEY_TYPE, TILE_KV, false, step),
                                columns.query_scales(word), columns.key_scales(word), step > 0);
  }
}

// Starts O += P V for the keys from FIRST to END. Without `adds`, the first step overwrites O, which is never cleared.
// A 16-bit V lies as TMA brought it, and so is transposed. A narrow one is a LaidBlock (narrow/laid.cuh).
template <int FIRST, int END, class Block>
DEVICE void multiply_values(const Columns& columns, const Block& v, bool adds) {
  constexpr bool IS_LAID = WEIGHT_BITS < 16;
  constexpr u32 N = (V_HEAD_DIM + 15) / 16 * 16, STRIP_BYTES = 16 * V_HEAD_DIM;
  UNROLL
  for (int step = FIRST / VALUE_STEP_KEYS; step < END / VALUE_STEP_KEYS; step++) {
    const int word = step / steps_in_word(VALUE_KIND);
    const u64 b = IS_LAID ? matrix(&v, step * 2 * STRIP_BYTES, STRIP_BYTES, false)
                          : matrix(&v, step * VALUE_STEP_KEYS * 128, TILE_KV * 128);
    tensor_multiply<VALUE_KIND>(columns.outputs(), columns.weights(step * VALUE_STEP_KEYS), b,
                                instruction(VALUE_KIND, WEIGHT_TYPE, VALUE_TYPE, N, !IS_LAID, step),
                                columns.weight_scales(word), columns.value_scales(word), adds || step > 0);
  }
}
