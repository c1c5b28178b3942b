// The rows of K or V where some keys are not to be read, or lie in pages. Such a key reads as zeros.
#pragma once

#include "work.cuh"

// The result must pass through Sequence::checked, which waits for it.
DEVICE Slot look_up(const Arguments& args, const Work& work, int key) {
  return work.sequence.look_up(args, key, may_read(args, work, key));
}

DEVICE const u16* row_at(const Strided<u16>& tensor, const Slot& slot, int head) {
  return slot.page == Slot::UNREAD ? nullptr : tensor.row(slot.page, slot.token, head);
}

struct KeyRows {
  const Arguments& args;
  const Work& work;
  const Strided<u16>& tensor;
  int first_channel = 0;

  DEVICE const u16* row(int key) const {
    const u16* const found = row_at(tensor, Sequence::checked(args, look_up(args, work, key)), work.kv_head);
    return found ? found + first_channel : nullptr;
  }
};
