// This file serves thread block clusters of two CTAs, which run at the same time and reach each other's shared memory.
// The other CTA is the "partner". An object in its shared memory is named by this CTA's own object at the same offset.
#pragma once

#include "tma.cuh"

DEVICE u32 partner_address(const void* own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(1 - cta_index() % 2));
  return address;
}

// Returns once every thread of both CTAs has called it or ended. The mbarriers that they initialised can then be used.
DEVICE void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}

DEVICE void arrive_at_partner(Barrier& barrier, bool when = true) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(
                   partner_address(&barrier)),
               "r"(u32{when})
               : "memory");
}

// Stores a word in the partner's `to`. The four bytes count towards the partner's mbarrier `full`.
DEVICE void send_to_partner(u32& to, Barrier& full, u32 word) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %2, [%1];" ::"r"(partner_address(&to)),
      "r"(partner_address(&full)), "r"(word)
      : "memory");
}

// Copies this CTA's `bytes` at `place` to the same place in the partner. They count towards the partner's `full`.
DEVICE void copy_to_partner(void* place, Barrier& full, u32 bytes) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%2], %3, [%1];" ::"r"(
                   partner_address(place)),
               "r"(partner_address(&full)), "r"(shared_address(place)), "r"(bytes)
               : "memory");
}

// These two functions act as tma_load and bulk_load, but write into both CTAs, and count towards the mbarrier of each.
DEVICE void tma_multicast(void* to, Barrier& full, const TensorMap& map, int channel, int token, int head, int batch) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%2, {%3, %4, %5, %6}], [%1], %7;" ::"r"(shared_address(to)),
      "r"(shared_address(&full)), "l"(&map), "r"(channel), "r"(token), "r"(head), "r"(batch), "h"(u16{3})
      : "memory");
}

DEVICE void bulk_multicast(void* to, Barrier& full, const void* from, u32 bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%2], %3, [%1], %4;" ::"r"(shared_address(to)),
      "r"(shared_address(&full)), "l"(from), "r"(bytes), "h"(u16{3})
      : "memory");
}
