// The jobs of the three warps that schedule a CTA's tiles and load them. Here and in the other jobs, n counts the CTA's
// tiles, and a Work with no blocks tells every warp to stop.
#pragma once

// The later a CTA picks its next tile, the more evenly the CTAs finish. So after a long tile it picks when the products
// are NOTICE_BLOCKS from that tile's end, which is time enough to find one and load its first blocks.
constexpr int NOTICE_BLOCKS = 768 / TILE_KV;

// Returns the blocks of a Work that one half's rows see. A half with no rows in the sequence sees none.
DEVICE Blocks seen_by(const Arguments& args, const Work& work, int half) {
  const QueryHalf::Inside rows(args, work, work.row + 128 * half);
  if (rows.begin == rows.end) return {};
  Blocks seen = Path<Side>::blocks(args, work, work.row + 128 * half, 128);
  if (SPLITS_KEYS) seen.keep(work.first_block, work.blocks);
  if (mixes_all(work.scale(args))) seen.mix_all();
  return seen;
}

// Loads tile n's Q. A single buffer is freed only just before it is needed again, so Q waits for it in L2.
DEVICE void load_queries(const Arguments& args, Shared& shared, u32 n) {
  const Work work = shared.queue.peek(n);
  const Cursor<Q_STAGES> cursor = query_cursor(n);
  NO_UNROLL
  for (int half = 0; Q_STAGES == 1 && n > 0 && half < HALVES; half++) {
    if (elect_lane()) QueryHalf::prefetch(args, work, work.row + 128 * half);
  }
  NO_UNROLL
  for (int half = 0; half < HALVES; half++) {
    cursor.wait_free(shared.q_gates[half]);
    if (elect_lane())
      shared.q[half][cursor.stage].load(args, work, work.row + 128 * half, shared.q_gates[half][cursor.stage].full);
  }
}

// Deals a hand at a time, posts its pieces to the queue, and loads their Q. Each four lanes deal one piece, and the
// first two of them find its blocks for one half each. Without DEALS_HANDS, all lanes deal the same piece.
DEVICE void deal_tiles(const Arguments& args, Shared& shared) {
  const int place = DEALS_HANDS ? lane_index() / 4 : 0, member = lane_index() - 4 * place;
  Dealer::Bookmark bookmark;
  u32 posted = 0, notices = 0;
  NO_UNROLL
  for (u32 hand = cta_index();; hand = uniform(lane_index() == 0 ? next_work_index(args, hand, bookmark.hands) : 0)) {
    const Work work = shared.dealer.deal(args, hand, place, bookmark, member == 0);
    const u32 pieces = lanes_where(work.blocks > 0 && member == 0), end = posted + count_bits(pieces);
    const bool is_last = any_lane(hand >= bookmark.hands || bookmark.hands <= cta_count());
    const bool awaits_notice = !is_last && end == posted + 1 && any_lane(work.blocks >= NOTICE_BLOCKS);
    if (work.blocks > 0 && member < HALVES) {
      const u32 n = posted + count_bits(pieces & low_bits(4 * place));
      shared.seen[n % WorkQueue::SLOTS][member] = seen_by(args, work, member);
      if (member == 0) shared.notice_block[n % WorkQueue::SLOTS] = awaits_notice ? work.blocks - NOTICE_BLOCKS : -1;
      shared.queue.post(n, work, member == 0);
    }
    if (is_last && lane_index() < HALVES) shared.queue.post(end, {}, lane_index() == 0);
    sync_warp();  // the lanes read each other's pieces
    NO_UNROLL
    for (; posted < end; posted++) load_queries(args, shared, posted);
    if (is_last) return;
    if (awaits_notice) shared.work_wanted.wait(notices++ % 2);
  }
}

// Fills the ring of K or of V with the blocks of each tile in the queue. `Load` is one of tma/load_*.cuh.
template <class Load, class Tensor, class Block>
DEVICE void load_blocks(const Arguments& args, const Tensor& tensor, Shared& shared, Block (&buffers)[STAGES],
                        Gate (&gates)[STAGES]) {
  if (!Load::TAKES_A_WARP && !elect_lane()) return;
  Cursor<STAGES> cursor;
  NO_UNROLL
  for (u32 n = 0;; n++) {
    const Work work = shared.queue.take(n);
    const int blocks = Load::TAKES_A_WARP ? uniform(work.blocks) : work.blocks;
    if (blocks <= 0) return;
    const Path<Side> path(args, work);
    Load next(args, work, path.column(0));
    NO_UNROLL
    for (int block = 0; block < blocks; block++, cursor.advance()) {
      const Load load = next;
      next = {args, work, path.column(block + 1)};  // the next block's page lookups overlap this block's copy
      load.into(args, work, buffers[cursor.stage], gates[cursor.stage].full, tensor, [&] { cursor.wait_free(gates); });
    }
  }
}
