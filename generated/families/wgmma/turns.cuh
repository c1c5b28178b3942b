// The ping-pong schedule: consumer warpgroups take turns, so that one's softmax overlaps another's GEMMs.
#pragma once

#include "../../ptx/base.cuh"

// A token that goes round the consumer warpgroups, starting at warpgroup 0: take() waits for it, and pass() hands it on
// without waiting. Named barrier 1 + w counts 256 threads: warpgroup w, which waits, and the one before it, which
// arrives. The 16-bit forward holds the token while it issues GEMMs. The long FP8 forward and some backwards hold it
// while they compute exponentials. The other schedules take no turns.
struct Turns {
  int warpgroup;

  DEVICE explicit Turns(int warpgroup) : warpgroup(warpgroup) {
    if (warpgroup == WARPGROUPS - 1) pass();
  }

  DEVICE void take() const {
    if (WARPGROUPS > 1) named_sync<256>(1 + warpgroup);
  }

  DEVICE void pass() const {
    if (WARPGROUPS > 1) named_arrive<256>(warpgroup == WARPGROUPS - 1 ? 1 : 2 + warpgroup);
  }
};
