// Loops that store or clear the rows of a tensor in global memory.
#pragma once

#include "../ptx/math.cuh"
#include "../ptx/memory.cuh"
#include "span.cuh"

constexpr int ROW_KERNEL_THREADS = 256;

// Calls visit(i, address) for values i and i + 1 of each pair of a fragment that lies in a tensor. row_at(r) returns
// the address of the thread's row r, or null if the tensor has no such row.
template <class Values, int CHANNELS, class RowAt, class Visit>
DEVICE void each_pair(RowAt row_at, Visit visit) {
  UNROLL
  for (int r = 0; r < Values::ROWS; r++) {
    auto* first = row_at(r);
    if (!first) continue;
    first += Values::first_column();
    UNROLL
    for (int i = 0; i < Values::COUNT; i += 2) {
      const bool lies_inside =
          (CHANNELS % 64 == 0 && CHANNELS >= Values::WIDTH) || Values::first_column() + Values::column_of(i) < CHANNELS;
      if (Values::row_of(i) == r && lies_inside) visit(i, first + Values::column_of(i));
    }
  }
}

// Returns a row_at for the rows of one head of a sequence, from `first_row` on.
template <class Values, class Item>
DEVICE auto rows_from(const Strided<Item>& tensor, const Span& span, int head, int first_row) {
  // The addresses differ by constant multiples of the stride, and so need no branch around their arithmetic.
  Item* const first = tensor.first_row(span, head) + (first_row + Values::row(0)) * tensor.token_stride;
  return [&tensor, &span, first, first_row](int r) {
    return span.has(first_row + Values::row(r)) ? first + (Values::row(r) - Values::row(0)) * tensor.token_stride
                                                : nullptr;
  };
}

template <class Values, int CHANNELS, class Item, class Visit>
DEVICE void each_pair(const Strided<Item>& tensor, const Span& span, int head, int first_row, Visit visit) {
  each_pair<Values, CHANNELS>(rows_from<Values>(tensor, span, head, first_row), visit);
}

// Transposes 4 x 4 words within each four lanes: lane i's word j trades places with lane j's word i.
DEVICE void transpose_among_four(u32 (&words)[4]) {
  UNROLL
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_high = lane_index() & bit;
    UNROLL
    for (int i = 0; i < 4; i++) {
      if (i & bit) continue;
      const u32 got = shuffle_bits_xor(is_high ? words[i] : words[i + bit], bit);
      words[i] = is_high ? got : words[i];
      words[i + bit] = is_high ? words[i + bit] : got;
    }
  }
}

// Stores a fragment as 16-bit elements; pair(i) packs values i and i + 1. Where four lanes share each 8 columns, they
// first trade pairs, so that each stores 16 bytes at a time.
template <class Values, int CHANNELS, class RowAt, class Pair>
DEVICE void store_pairs(RowAt row_at, Pair pair) {
  if constexpr (!Values::IS_IN_QUADS) {
    each_pair<Values, CHANNELS>(row_at, [&](int i, u16* at) { store_global(at, pair(i)); });
  } else {
    const int lane = lane_index() % 4;
    UNROLL
    for (int r = 0; r < Values::ROWS; r++) {
      const int first = r / 2 * Values::WIDTH / 2 + r % 2 * 2;
      u16* const to = row_at(r);
      UNROLL
      for (int column = 0; column < CHANNELS; column += 32) {
        Chunk chunk;
        UNROLL
        for (int j = 0; j < 4; j++) chunk.word[j] = pair(first + min(column + 8 * j, CHANNELS - 8) / 2);
        transpose_among_four(chunk.word);
        if (to && column + 8 * lane < CHANNELS) store_streaming(to + 8 * lane + column, chunk);
      }
    }
  }
}

template <class Values, int CHANNELS, class Pair>
DEVICE void store_pairs(const Strided<u16>& tensor, const Span& span, int head, int first_row, Pair pair) {
  store_pairs<Values, CHANNELS>(rows_from<Values>(tensor, span, head, first_row), pair);
}

// The range of tokens that the main kernels write. It is empty if there is nothing to attend to. In a varlen batch
// (`starts` is not null) it excludes the tokens before the first sequence and after the last.
struct Covered {
  int first = 0, end = 0;

  DEVICE Covered(bool attends, const int* starts, int batch, int tokens) {
    if (!attends) return;
    first = starts ? max(min(starts[0], tokens), 0) : 0;
    end = starts ? max(min(starts[batch], tokens), first) : tokens;
  }
};

// The whole grid calls visit(batch, token, head) for the rows that are not covered.
template <int THREADS = ROW_KERNEL_THREADS, class Visit>
DEVICE void each_uncovered_row(const Covered& covered, i64 batch, int tokens, i64 heads, Visit visit) {
  const i64 skipped = covered.end - covered.first, left = tokens - skipped;
  NO_UNROLL
  for (i64 row = i64{cta_index()} * THREADS + thread_index(); row < batch * left * heads;
       row += i64{cta_count()} * THREADS) {
    const i64 token = row / heads % left;
    visit(row / heads / left, token < covered.first ? token : token + skipped, row % heads);
  }
}

template <int CHANNELS, class Item>
DEVICE void clear_row(Item* row) {
  NO_UNROLL
  for (int channel = 0; channel < CHANNELS; channel++) row[channel] = 0;
}
