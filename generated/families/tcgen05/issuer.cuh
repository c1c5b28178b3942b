// The job of the one thread that issues every product. For each block it issues, in this order:
//
//   O0 += P0 V (the block before),  S0 = Q0 K',  O1 += P1 V (the block before),  S1 = Q1 K'
//
// So the tensor cores work for one half while the other weighs its scores. "The block before" a tile's first is the
// last of the previous tile, and the tensor cores need not drain between tiles.
//
// A half's Q K' overwrites the P that the P V just ahead of it reads, with no wait between them. That relies on one
// thread's products running in order, as NVIDIA's own attention kernels do; the PTX manual promises less.
#pragma once

#include "products.cuh"

class Issuer {
 public:
  DEVICE explicit Issuer(Shared& shared) : shared(shared), allocation(shared.allocation) {}

  DEVICE void run() {
    NO_UNROLL
    for (u32 n = 0;; n++) {
      const int blocks = shared.queue.take(n).blocks, notice_block = shared.notice_block[n % WorkQueue::SLOTS];
      UNROLL
      for (int half = 0; half < HALVES; half++) halves[half].seen = shared.seen[n % WorkQueue::SLOTS][half];
      q_cursor = query_cursor(n);
      int block = 0;
      NO_UNROLL
      do {
        const bool has_values = n > 0 || block > 0;
        if (has_values) await(v_cursor, shared.v_gates);
        add_values(0);
        if (blocks) await(k_cursor, shared.k_gates), score(0, block);
        add_values(1);
        if (!blocks) return;  // no commit may follow the last that the CTA waits for
        if (has_values) release(v_cursor, shared.v_gates);
        score(1, block);
        release(k_cursor, shared.k_gates);
        shared.work_wanted.arrive(block == notice_block);
      } while (++block < blocks);
    }
  }

 private:
  // What the issuer remembers of a half. The flags describe the block whose scores it issued last.
  struct Progress {
    Blocks seen;
    bool owes_values = false, is_first = false, is_last = false;
    u32 block_lap = 0, tile_lap = 0;  // the parities of the half's barriers
  };

  Shared& shared;
  const u32 allocation;
  Progress halves[HALVES];
  Cursor<Q_STAGES> q_cursor;
  Cursor<STAGES> k_cursor, v_cursor;

  // A loader that gathers keys may have used cp.async, whose writes the tensor cores see only through a proxy fence.
  DEVICE static void await(const Cursor<STAGES>& cursor, Gate (&gates)[STAGES]) {
    cursor.wait_full(gates);
    if (GATHERS) fence_shared_for_async();
  }

  DEVICE static void release(Cursor<STAGES>& cursor, Gate (&gates)[STAGES]) {
    tensor_commit(gates[cursor.stage].free);
    cursor.advance();
  }

  // Issues a half's Q K' if it sees the block. A half that sees nothing of a tile must still pass its Q buffer on.
  DEVICE void score(int half, int block) {
    Progress& own = halves[half];
    if (block == 0) q_cursor.wait_full(shared.q_gates[half]);
    if (own.seen.has(block)) {
      own.owes_values = true, own.is_first = block == own.seen.begin, own.is_last = block == own.seen.end - 1;
      if (SCORE_SCALE_WORDS && own.is_first) shared.signals[half].scaled.wait(own.tile_lap);
      tensor_fence_after_sync();
      multiply_scores({allocation, half}, shared.q[half][q_cursor.stage], shared.k[k_cursor.stage]);
      tensor_commit(shared.signals[half].scored);
    }
    if (block == max(own.seen.end - 1, 0)) tensor_commit(shared.q_gates[half][q_cursor.stage].free);
  }

  // Issues the P V that a half is owed. It starts on the early keys while the last ones are still being weighed.
  DEVICE void add_values(int half) {
    Progress& own = halves[half];
    if (!own.owes_values) return;
    if (EARLY_KEYS) add_keys<0, EARLY_KEYS>(half, shared.signals[half].weighed_early);
    add_keys<EARLY_KEYS, TILE_KV>(half, shared.signals[half].weighed);
    if (own.is_last) tensor_commit(shared.signals[half].summed);
    own.owes_values = false, own.block_lap ^= 1, own.tile_lap ^= own.is_last;
  }

  template <int FIRST, int END>
  DEVICE void add_keys(int half, Barrier& weighed) {
    weighed.wait(halves[half].block_lap);
    tensor_fence_after_sync();
    multiply_values<FIRST, END>({allocation, half}, shared.v[v_cursor.stage], !halves[half].is_first);
  }
};
