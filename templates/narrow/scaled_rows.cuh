// The Scaling (see slice_codes.cuh) of a cache with scaled rows. A key's first args.coded_dim channels are E4M3 codes,
// in blocks that each have a scale. The others, which all lie in its last panel, are a tail of 16-bit elements.
#pragma once

#include "row_scales.cuh"
#include "slice_codes.cuh"

template <int FIRST, int PANELS>
class RowScaling {
 public:
  DEVICE void fetch(const Arguments& args, const Slot& slot, int head) {
    const u8* const first = scales_of(args, slot, head);
    const bool reads = slot.page != Slot::UNREAD;
    UNROLL
    for (int panel = 0; panel < PANELS; panel++) {
      const u8* const scale = first + channel_of(panel) * args.scale_reciprocal / 1024 * args.scale_bytes;
      const bool is_wanted = reads && !is_tail(args, panel);
      const int byte = is_wanted && args.scale_bytes == 1 ? *scale : 0;
      scales[panel] = load_global_if(reinterpret_cast<const int*>(scale), is_wanted && args.scale_bytes > 1, byte);
    }
    if (!ends_key(PANELS - 1)) return;
    tail_end = load_global_if(tail_of(args, slot, head) + 1, reads && is_tail(args, PANELS - 1));
  }

  // In the tail, a thread's first eight elements take the place of its codes.
  DEVICE static const void* source(const Arguments& args, const Slot& slot, int head, int panel, const void* codes) {
    return is_tail(args, panel) ? tail_of(args, slot, head) : codes;
  }

  DEVICE void unpack(const Arguments& args, int panel, const Chunk& codes, Chunk (&elements)[2]) const {
    elements[0] = codes, elements[1] = tail_end;
    if (is_tail(args, panel)) return;
    const float scale = value_of_scale(args, scales[panel]);
    UNROLL
    for (int j = 0; j < 8; j++) {
      const u32 word = codes.word[j / 2];
      elements[j / 4].word[j % 4] =
          Element::pack(value_of(word, j % 2 * 2) * scale, value_of(word, j % 2 * 2 + 1) * scale);
    }
  }

 private:
  u32 scales[PANELS];
  Chunk tail_end = {};

  DEVICE static u32 channel_of(int panel) { return FIRST + 64 * panel + own_channel(); }
  DEVICE static bool ends_key(int panel) { return FIRST + 64 * panel + 64 == HEAD_DIM; }
  DEVICE static bool is_tail(const Arguments& args, int panel) {
    return ends_key(panel) && static_cast<int>(channel_of(panel)) >= args.coded_dim;
  }

  DEVICE static const Chunk* tail_of(const Arguments& args, const Slot& slot, int head) {
    return reinterpret_cast<const Chunk*>(row_of(args.k_tail, slot, head) + (channel_of(PANELS - 1) - args.coded_dim));
  }

  // A scale is an FP32, or a byte that is its exponent. This takes both without a branch. The byte 0 is 2^-127, and 255
  // is NaN, which the product with 0 makes of an infinity.
  DEVICE static float value_of_scale(const Arguments& args, u32 scale) {
    const bool is_byte = args.scale_bytes == 1;
    const float value = float_from_bits(max(scale << (is_byte ? 23 : 0), is_byte ? 1u << 22 : 0u));
    return fmaf(value, 0.f, value);
  }

  // Without FP8 instructions, two codes are quicker to unpack together.
  DEVICE static float value_of(u32 codes, int i) {
    if constexpr (HAS_FP8 || !(IS_SAME<Element, Bf16> || IS_SAME<Element, Fp16>)) {
      return E4m3::unpack(codes, i);
    } else {
      const u32 pair = unpack_pair<E4m3, Bf16>(codes, i / 2);
      return float_from_bits(i % 2 ? pair & 0xffff0000 : pair << 16);
    }
  }
};
