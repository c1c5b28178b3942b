// The job of the forward's first producer warp, which schedules the CTA's tiles and loads their Q. Here and in the
// other jobs, n counts the CTA's tiles, and a Work with no blocks tells every warp to stop.
//
// Each four lanes deal one piece of a hand, and find its blocks for one consumer each. Without DEALS_HANDS all lanes
// deal the same piece, which then stays in the uniform registers. The warp must be seen to stay converged, or ptxas
// stops using those: so all lanes wait at every barrier, and meet again after one has acted alone.
#pragma once

// All threads call this first. Small boxes leave out the rows past the end of a sequence, whose stray values could slow
// their warp's softmax.
DEVICE void clear_queries(const Arguments& args, Shared& shared) {
  NO_UNROLL
  for (u32 i = thread_index(); args.box_rows < 64 && i < sizeof(shared.q) / sizeof(Chunk); i += THREADS) {
    store_shared(reinterpret_cast<Chunk*>(shared.q) + i, Chunk{});
  }
  fence_shared_for_async();
}

DEVICE bool gives_notice(const Arguments& args, const Work& work) {
  return !SEARCHES_FOR_TILES || has_partner(args) || work.blocks >= NOTICE_BLOCKS;
}

// Returns the blocks of a Work that one consumer's rows see. With SKIPS_TILES, rows outside the sequence see none.
DEVICE Blocks seen_by(const Arguments& args, const Work& work, int warpgroup) {
  const int first_row = first_row_of(args, work.row, warpgroup);
  Blocks seen = Path<Side>::blocks(args, work, first_row, 64);
  if (SPLITS_KEYS) seen.keep(work.first_block, work.blocks);
  if (mixes_all(work.scale(args))) seen.mix_all();
  if (SKIPS_TILES && QueryRun::rows_inside(args, work, first_row) <= 0) seen.begin = seen.end = 0;
  return seen;
}

// Posts a hand's pieces to the queue as tiles n onwards. `pieces` has a bit for the first lane of each. A tile is
// posted once the lane of every consumer has arrived.
DEVICE void post_hand(const Arguments& args, Shared& shared, u32 n, const Work& work, u32 pieces, bool awaits_notice) {
  const int member = DEALS_HANDS ? lane_index() % 4 : lane_index();
  const u32 own = n + count_bits(pieces & low_bits(lane_index() - member));
  if (work.blocks > 0 && member < WARPGROUPS) {
    shared.seen[own % WorkQueue::SLOTS][member] = seen_by(args, work, member);
    if (member == 0)
      shared.notice_block[own % WorkQueue::SLOTS] = awaits_notice ? max(work.blocks - NOTICE_BLOCKS, 0) : -1;
    shared.queue.post(own, work, member == 0);
  }
  sync_warp();
}

// Loads tile n's Q, and first prefetches it into L2 if it must wait for that. With STARTS_EARLY the first tile waits
// for the previous kernel, and a prefetch is safe before that because it returns no data. A single Q buffer is freed
// only just before it is needed again; but there the prefetch is a loss for rows that are not whole 32-byte sectors.
DEVICE void load_runs(const Arguments& args, Shared& shared, const Work& work, u32 n) {
  const Cursor<Q_STAGES> cursor = {n % Q_STAGES, n / Q_STAGES % 2};
  if ((n == 0 ? STARTS_EARLY : Q_STAGES == 1 && QK_COLUMNS % 16 == 0) && elect_lane()) {
    NO_UNROLL
    for (int w = 0; w < WARPGROUPS; w++) QueryRun::prefetch(args, work, first_row_of(args, work.row, w));
  }
  if (STARTS_EARLY && n == 0) join_stream();
  UNROLL
  for (int w = 0; w < WARPGROUPS; w++) {
    cursor.wait_free(shared.q_gates[w]);
    Barrier& full = shared.q_gates[w][cursor.stage].full;
    if (elect_lane()) shared.q[w][cursor.stage].load(args, work, first_row_of(args, work.row, w), full);
  }
}

DEVICE void load_queries(const Arguments& args, Shared& shared) {
  const u32 takers = cta_count() >> cluster_log2(args), place = DEALS_HANDS ? lane_index() / 4 : 0;
  Dealer::Bookmark bookmark;
  u32 hand = cta_index() >> cluster_log2(args), posted = 0, loaded = 0, notices = 0, picks = 0;
  NO_UNROLL
  for (bool is_last = false; !is_last; hand = uniform(hand)) {
    const auto pick_next = [&] {
      sync_warp();
      if (has_partner(args)) {
        hand = shared.partner.share_next_index(args, picks++, hand, bookmark.hands);
      } else if (lane_index() == 0) {
        hand = next_work_index(args, hand, bookmark.hands);
      }
      sync_warp();
    };
    const Work work = shared.dealer.deal(args, hand, place, bookmark, lane_index() == 4 * place);
    const u32 pieces = DEALS_HANDS ? lanes_where(work.blocks > 0 && lane_index() % 4 == 0) : any_lane(work.blocks > 0);
    const u32 count = count_bits(pieces);
    is_last = any_lane(hand >= bookmark.hands || bookmark.hands <= takers);
    const bool awaits_notice = count == 1 && !is_last && any_lane(gives_notice(args, work));
    post_hand(args, shared, posted, work, pieces, awaits_notice);
    posted += count;
    if (is_last && lane_index() < WARPGROUPS) shared.queue.post(posted, {}, lane_index() == 0);
    const bool picks_early = !awaits_notice && (loaded > 0 || !STARTS_EARLY);  // the counter must wait for the stream
    if (!is_last && picks_early) pick_next();
    // The Q of a hand's last tiles is loaded after the next hand is dealt, so that the K loader does not run out of
    // tiles.
    NO_UNROLL
    for (; loaded < posted - (is_last ? 0 : min(count / 2, 2u)); loaded++) {
      load_runs(args, shared, Work(DEALS_HANDS ? shared.queue.peek(loaded) : work), loaded);
    }
    if (awaits_notice) shared.work_wanted.wait(notices++ % 2);
    if (!is_last && !picks_early) pick_next();
  }
}
