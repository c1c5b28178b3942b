// Emulates what the two CTAs of a thread block cluster do together.
#include <cstring>

#include "machine.h"

namespace emulator {

Cta& partner() {
  Cta* const other = machine.thread->cta->partner;
  if (!other) fault("this launch has no clusters");
  if (!other->running_threads) fault("the partner has ended");
  return *other;
}

int place_in_cluster() { return machine.thread->cta->partner ? cta_index() % 2 : 0; }

void open_cluster_barrier_if_due(Cta& cta) {
  Cta* const other = cta.partner;
  if (!other || cta.cluster_waiters < cta.running_threads || other->cluster_waiters < other->running_threads) return;
  for (Cta* each : {&cta, other}) each->cluster_waiters = 0, each->cluster_generation++, each->has_multicast = false;
}

void sync_cluster() {
  Cta& cta = *machine.thread->cta;
  if (!cta.partner) fault("this launch has no clusters");
  const u32 generation = cta.cluster_generation;
  cta.cluster_waiters++;
  open_cluster_barrier_if_due(cta);
  block({&cta.cluster_generation, generation, "the cluster's barrier"});
}

void send_to_partner(u32 to, u32 barrier, u32 word) {
  char* const shared = shared_bytes(partner(), to, sizeof word, sizeof word);
  begin_load(partner(), to, barrier, sizeof word, [=] { memcpy(shared, &word, sizeof word); });
}

void copy_to_partner(u32 place, u32 barrier, u32 bytes) {
  check_fenced(*machine.thread->cta, place, bytes);
  const char* const from = shared_bytes(*machine.thread->cta, place, bytes, 16);
  char* const to = shared_bytes(partner(), place, bytes, 16);
  begin_load(partner(), place, barrier, bytes, [=] { memcpy(to, from, bytes); });
}

}  // namespace emulator
