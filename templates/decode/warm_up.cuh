// While the launch before it drains, a CTA asks L2 for half a round of keys. That launch may still change the
// lengths or the pages, so this is a guess: it reports nothing, and all is read anew afterwards.
#pragma once

#include "../ptx/tma.cuh"
#include "pieces.cuh"

DEVICE void warm_up(const Arguments& guess) {
  each_piece(guess, [&](const Piece& piece) {
    const int end_key = min(piece.end_key, piece.first_key + ROUND / 2);
    NO_UNROLL
    for (int key = piece.first_key + thread_index() / 2; key < end_key; key += THREADS / 2) {
      const Slot slot = slot_of(guess, piece.work, key);
      if (slot.page == Slot::UNREAD) continue;
      const bool of_v = thread_index() % 2;
      const int head = piece.work.kv_head;
      bulk_prefetch(of_v ? row_at(guess.v, slot, head) : row_at(guess.k, slot, head),
                    2 * (of_v ? V_HEAD_DIM : HEAD_DIM));
    }
    return false;
  });
}
