// This file describes one head's rows of a tensor in global memory (Source), and each thread's part in copying a tile
// of them (Share).
#pragma once

#include "../../core/span.cuh"
#include "tile.cuh"

// COPIERS threads copy a tile together. LANES adjacent lanes copy one row of a panel: eight for its whole 128 bytes.
template <int LANES = 8>
DEVICE int own_row() {
  return static_cast<u32>(COPIERS == THREADS ? thread_index() : thread_index() % COPIERS) / LANES;
}

template <int LANES = 8>
DEVICE int own_chunk() {
  return static_cast<u32>(thread_index()) % LANES;
}

struct Source {
  const u16* first;  // this thread's chunk of token 0
  i64 token_stride;
  u32 tokens;

  DEVICE Source(const Strided<u16>& tensor, const Span& span, int head)
      : first(opaque(tensor.first_row(span, head) + own_row() * tensor.token_stride + own_chunk() * 8)),
        token_stride(tensor.token_stride),
        tokens(span.count) {}
};

// Share lists this thread's 16-byte chunks of a tile. Channels are padded with zeros to a multiple of 16. Rows outside
// the sequence become zeros too, and their memory is never read.
template <class Buffer, int CHANNELS, int LANES = 8>
struct Share {
  static_assert(LANES == 8 || CHANNELS <= 8 * LANES, "the lanes must cover a row of a panel");
  static constexpr int ROWS_AT_ONCE = COPIERS / LANES;
  static constexpr int PANELS = (CHANNELS + 63) / 64;
  static constexpr int COUNT = (Buffer::ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE * PANELS;

  DEVICE static int own_row() { return ::own_row<LANES>(); }
  DEVICE static int own_chunk() { return ::own_chunk<LANES>(); }

  DEVICE static bool has(int i) {
    const int end = (i / PANELS + 1) * ROWS_AT_ONCE;
    return (end <= Buffer::ROWS || end - ROWS_AT_ONCE + own_row() < Buffer::ROWS) &&
           lies_before(i, (CHANNELS + 15) / 16 * 16);
  }

  // The compiler keeps each chunk's address in a register from block to block. Wide heads need those registers to load
  // fragments ahead of their MMAs, so a thread with many chunks hides its offset, and the addresses share one register.
  DEVICE static char* place(int i, Buffer& buffer) {
    const u32 offset = buffer.offset_of(own_row(), own_chunk());
    return buffer.at(PANELS > 2 && COUNT > 8 ? opaque(offset) : offset, i / PANELS * ROWS_AT_ONCE, i % PANELS * 8);
  }

  // Calls visit(i, chunk i's address, whether to read it) for each chunk.
  template <class Visit>
  DEVICE static void each(const Source& source, int first_token, Visit visit) {
    const u16* row = opaque(source.first + first_token * source.token_stride);
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      if (i > 0 && i % PANELS == 0) row = opaque(row + ROWS_AT_ONCE * source.token_stride);
      const u32 token = first_token + own_row() + i / PANELS * ROWS_AT_ONCE;
      visit(i, row + i % PANELS * 64, has(i) && token < source.tokens && lies_before(i, CHANNELS));
    }
  }

  // This form gathers rows that lie anywhere: find(token) returns a row's address, or null for zeros. Each lane looks
  // up one of the warp's rows, so all lanes must call this. It calls visit(i, the address of chunk i's row, whether to
  // read the chunk).
  template <class Find, class Visit>
  DEVICE static void each_found(Find find, int first_token, Visit visit) {
    constexpr int WARP_SPAN = 32 / LANES;  // the rows that a warp copies at once
    const int lane = lane_index(), warp_token = first_token + own_row() / WARP_SPAN * WARP_SPAN;
    const int lane_token = warp_token + lane % WARP_SPAN + lane / WARP_SPAN * ROWS_AT_ONCE;
    u64 found = 0, row = 0;
    UNROLL
    for (int i = 0; i < COUNT; i++) {
      const int pass = i / PANELS;
      if (i % (LANES * PANELS) == 0) found = reinterpret_cast<u64>(find(lane_token + pass * ROWS_AT_ONCE));
      if (i % PANELS == 0) row = shuffle_wide(found, pass % LANES * WARP_SPAN + lane / LANES);
      visit(i, row, has(i) && row && lies_before(i, CHANNELS));
    }
  }

  // This overload visits chunks as the one for a Source does, but takes each row's address from rows.row(token).
  template <class Rows, class Visit>
  DEVICE static void each(const Rows& rows, int first_token, Visit visit) {
    const u16* own = nullptr;
    each_found([&](int token) { return rows.row(token); }, first_token,
               [&](int i, u64 row, bool reads) {
                 if (i % PANELS == 0) own = opaque(reinterpret_cast<const u16*>(row + 16 * own_chunk()));
                 visit(i, own + i % PANELS * 64, reads);
               });
  }

 private:
  DEVICE static bool lies_before(int i, int channel) {
    const int first = i % PANELS * 64;
    return first + 64 <= channel || first + own_chunk() * 8 < channel;
  }
};
