// The rows of K or V where some keys are not to be read, or lie in pages. Such a key reads as zeros.
#pragma once

#include "work.cuh"

DEVICE Slot slot_to_read(const Arguments& args, const Work& work, int key) {
  return may_read(args, work, key) ? work.sequence.slot(args, key) : Slot{Slot::UNREAD, 0};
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
    const u16* const found = row_at(tensor, slot_to_read(args, work, key), work.kv_head);
    return found ? found + first_channel : nullptr;
  }
};
