// Thread block clusters for the forward. On long sequences, two CTAs ("partners") share one tile of twice the queries.
// Each loads half of every block of K and V and multicasts it to both, which halves the reads of L2 and the power that
// they take. The launch descriptor decides whether to cluster, so one kernel serves both ways.
#pragma once

#include "../ptx/cluster.cuh"
#include "pipe.cuh"
#include "tile.cuh"

DEVICE bool has_partner(const Arguments& args) { return cluster_log2(args) > 0; }

// A cluster has one CTA or two, so its log2 is also the mask for the place.
DEVICE int place_in_cluster(const Arguments& args) { return cta_index() & cluster_log2(args); }

// Returns the first of a consumer's 64 rows. Partners take alternate runs of 64, so that a causal mask leaves both
// about as much to do.
DEVICE int first_row_of(const Arguments& args, int tile_row, int warpgroup) {
  return tile_row + 64 * ((warpgroup << cluster_log2(args)) + place_in_cluster(args));
}

// The mbarriers and the mailbox through which a CTA's partner signals it. Both CTAs fill RINGS rings of buffers.
template <int RINGS>
struct Partner {
  Barrier free[RINGS][STAGES];
  Gate index_gate;
  u32 index;  // the next tile's index, as the cluster's first CTA sent it

  DEVICE void init() {
    for (int i = 0; i < RINGS * STAGES; i++) free[i % RINGS][i / RINGS].init(1);
    index_gate.init(1, 1);
  }

  // Tells the partner that this CTA's stage is free, and waits until the partner's is, since a multicast writes both.
  // No stage fills without both CTAs, so neither can get a lap ahead.
  DEVICE void meet(int ring, Cursor<STAGES> cursor) {
    arrive_at_partner(free[ring][cursor.stage]);
    free[ring][cursor.stage].wait(cursor.lap);
  }

  // A warp calls this for the index of the hand after its n-th, and its first lane gets it. The cluster's first CTA
  // picks the index and sends it to the second.
  DEVICE u32 share_next_index(const Arguments& args, u32 n, u32 latest, u32 pieces) {
    if (place_in_cluster(args) == 0) {
      if (lane_index() == 0) latest = next_work_index(args, latest, pieces);
      sync_warp();
      index_gate.free.wait(n % 2);
      if (lane_index() == 0) send_to_partner(index, index_gate.full, latest);
      return latest;
    }
    if (lane_index() == 0) index_gate.full.arrive_expecting(sizeof(index)), arrive_at_partner(index_gate.free);
    sync_warp();
    index_gate.full.wait(n % 2);
    return index;
  }
};
