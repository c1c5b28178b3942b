// The job of the forward's first producer warp, which schedules the CTA's tiles and loads their Q. Here and in the other
// jobs, n counts the CTA's tiles, and a Work with no blocks tells every warp to stop.
//
// With DEALS_HANDS the whole warp takes part, and each four lanes deal one piece of a hand. Otherwise one elected lane
// does it all, in the uniform registers, which spares the few others that a producer has.
#pragma once

DEVICE int dealing_lane() { return DEALS_HANDS ? lane_index() : 0; }
DEVICE bool elect_dealer() { return !DEALS_HANDS || elect_lane(); }
DEVICE u32 from_first_dealer(u32 x) { return DEALS_HANDS ? uniform(x) : x; }
DEVICE void sync_dealers() {
  if (DEALS_HANDS) sync_warp();
}

// Posts a hand's pieces to the queue as tiles n onwards, and returns their count. A lone piece may give notice.
DEVICE u32 post_hand(const Arguments& args, Shared& shared, u32 n, const Work& work, bool may_give_notice) {
  const int member = dealing_lane() % 4;
  const u32 pieces = DEALS_HANDS ? lanes_where(work.blocks > 0 && member == 0) : work.blocks > 0;
  const u32 own = n + count_bits(pieces & low_bits(dealing_lane() - member));
  NO_UNROLL
  for (int w = member; w < WARPGROUPS && work.blocks > 0; w += DEALS_HANDS ? 4 : 1) {
    Blocks seen = Path<Side>::blocks(args, work, first_row_of(args, work.row, w), 64);
    if (SPLITS_KEYS) seen.keep(work.first_block, work.blocks);
    if (mixes_all(work.scale(args))) seen.mix_all();
    shared.seen[own % WorkQueue::SLOTS][w] = seen;
  }
  sync_dealers();
  if (work.blocks > 0 && member == 0) {
    const bool gives_notice = may_give_notice && pieces == 1 && (has_partner(args) || work.blocks >= NOTICE_BLOCKS);
    shared.notice_block[own % WorkQueue::SLOTS] = gives_notice ? max(work.blocks - NOTICE_BLOCKS, 0) : -1;
    shared.queue.post(own, work);
  }
  sync_dealers();
  return count_bits(pieces);
}

// All dealers wait for each buffer. If one lane did, ptxas would take the warp to have diverged for good.
DEVICE void load_runs(const Arguments& args, Shared& shared, const Work& work, u32 n) {
  const Cursor<Q_STAGES> cursor = {n % Q_STAGES, n / Q_STAGES % 2};
  // A single Q buffer is freed only just before it is needed again, so prefetch Q into L2 meanwhile. The prefetch is a
  // loss for rows that are not whole 32-byte sectors.
  NO_UNROLL
  for (int w = 0; Q_STAGES == 1 && QK_COLUMNS % 16 == 0 && n > 0 && w < WARPGROUPS; w++) {
    if (elect_dealer()) QueryRun::prefetch(args, work, first_row_of(args, work.row, w));
  }
  NO_UNROLL
  for (int w = 0; w < WARPGROUPS; w++) {
    cursor.wait_free(shared.q_gates[w]);
    if (elect_dealer()) shared.q[w][cursor.stage].load(args, work, first_row_of(args, work.row, w), shared.q_gates[w][cursor.stage].full);
  }
}

DEVICE void load_queries(const Arguments& args, Shared& shared) {
  const u32 takers = cta_count() >> cluster_log2(args);
  Dealer::Bookmark bookmark;
  u32 hand = cta_index() >> cluster_log2(args), posted = 0, loaded = 0, notices = 0;
  NO_UNROLL
  for (bool is_last = false; !is_last; hand = from_first_dealer(hand)) {
    const auto pick_next = [&] {
      sync_dealers();
      if (dealing_lane() == 0) {
        hand = has_partner(args) ? shared.partner.share_next_index(args, posted - 1, hand, bookmark.hands)
                                 : next_work_index(args, hand, bookmark.hands);
      }
      sync_dealers();
    };
    const Work work = shared.dealer.deal(args, hand, dealing_lane() / 4, bookmark, dealing_lane() % 4 == 0);
    is_last = from_first_dealer(hand >= bookmark.hands || bookmark.hands <= takers);
    const u32 count = post_hand(args, shared, posted, work, !is_last);
    const bool waits = count && static_cast<int>(from_first_dealer(shared.notice_block[posted % WorkQueue::SLOTS])) >= 0;
    if (STARTS_EARLY && posted == 0) {
      if (work.blocks > 0 && dealing_lane() == 0) warm_up(args, work);
      join_stream();
    }
    posted += count;
    if (is_last && dealing_lane() == 0) shared.queue.post(posted, {});
    if (!is_last && !waits) pick_next();
    // The Q of a hand's last tiles is loaded after the next hand is dealt, so that the K loader does not run out of tiles.
    const u32 end = is_last ? posted : posted - min(count / 2, 2u);
    NO_UNROLL
    for (; loaded < end; loaded++) load_runs(args, shared, Work(DEALS_HANDS ? shared.queue.peek(loaded) : work), loaded);
    if (waits) shared.work_wanted.wait(notices++ % 2), pick_next();
  }
}
