// Stands in for cache.cuh when there is no KV cache: a sequence's keys are contiguous, and its "page" is its batch
// entry.
#pragma once

#include "../core/span.cuh"

struct UnpagedKeys {
  static constexpr bool HAS_PAGES = false;

  DEVICE static Slot look_up(const Arguments& /*args*/, int page, int index, bool wanted) {
    return {page, wanted ? index : -1};
  }
  DEVICE static Slot checked(const Arguments& /*args*/, const Slot& found) {
    return {found.token >= 0 ? found.page : Slot::UNREAD, found.token};
  }
  DEVICE static Slot checked(const Arguments& args, const Slot& found, bool& /*is_bad*/) {
    return checked(args, found);
  }
  DEVICE static void report_page(const Arguments& /*args*/, bool /*is_bad*/) {}
  DEVICE static bool is_paged(const Arguments& /*args*/) { return false; }
  DEVICE static bool begins_run(const Arguments& /*args*/, const Slot& /*slot*/, u32 /*keys*/) { return true; }
};
