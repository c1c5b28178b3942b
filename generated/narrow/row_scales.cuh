// Finds the scales of a cache's scaled rows, whose layout the kernel's arguments describe.
#pragma once

#include "../core/span.cuh"

// Returns the address of a key's first scale. The tensor's strides count scales, which have args.scale_bytes each.
DEVICE u8* scales_of(const Arguments& args, const Slot& slot, int head) {
  return args.k_scales.data +
         (args.k_scales.row(static_cast<u32>(slot.page), static_cast<u32>(slot.token), head) - args.k_scales.data) *
             args.scale_bytes;
}
