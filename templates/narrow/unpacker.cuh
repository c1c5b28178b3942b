// A Loader for narrow tensors that the GPU does not multiply as they are. Codes and scales wait in registers, and go
// to shared memory as 16-bit elements, which hold a code times its scale exactly.
#pragma once

#include "../contracts/key_rows.cuh"
#include "../warp/source.cuh"
#include "formats.cuh"
#include "scales.cuh"

// A row of a tensor, or none if the page is Slot::UNREAD; and for V, which block of scales it has.
struct Spot {
  Slot slot;
  int head, block;
};

// With a row for each head of a group, query by query.
struct QuerySpots {
  const Arguments& args;
  const Work& work;
  u32 group;

  template <int BLOCK>
  DEVICE Spot at(int row) const {
    const Span queries = work.sequence.queries(args);
    const int query = static_cast<u32>(row) / group, member = static_cast<u32>(row) % group;
    return {{queries.has(query) ? queries.batch : Slot::UNREAD, queries.start + query}, work.head + member, 0};
  }
};

struct KeySpots {
  const Arguments& args;
  const Work& work;

  template <int BLOCK>
  DEVICE Spot at(int key) const {
    const Slot slot = slot_of(args, work, key);
    const Span keys = work.sequence.keys(args);
    return {slot, work.kv_head, CACHED ? slot.token / BLOCK : block_of_key<BLOCK>(keys, work.sequence.batch, key)};
  }
};

template <class Spots>
struct CodedRows {
  Spots spots;
  const Strided<u16>& codes;
  Scales scales;
};

template <class Format, bool IS_V, class Buffer, int CHANNELS>
class Unpacker {
 public:
  DEVICE explicit Unpacker(Buffer& buffer) : buffer(buffer) {}

  template <class Rows>
  DEVICE void fetch(const Rows& rows, int first_row, bool wanted = true) {
    const auto codes_of = [&](const Spot& spot) { return rows.codes.row(spot.slot.page, spot.slot.token, spot.head); };
    each(rows, first_row, wanted, codes_of, [&](int i, const u8* row, int channel, bool reads) {
      const u8* const from = row + channel * Format::BITS / 8;
      codes[i] = Format::BITS == 8 ? load_global_if(reinterpret_cast<const u64*>(from), reads)
                                   : static_cast<u32>(load_global_if(reinterpret_cast<const int*>(from), reads, 0));
    });
    if constexpr (Format::BLOCK > 0) {
      const auto scales_of = [&](const Spot& spot) {
        return IS_V ? rows.scales.of_block(spot.slot.page, spot.block, spot.head)
                    : rows.scales.of_token(spot.slot.page, spot.slot.token, spot.head);
      };
      each(rows, first_row, wanted, scales_of, [&](int i, const u8* row, int channel, bool reads) {
        scales[i] = reads ? load_scales(rows.scales, row, channel) : 0;
      });
    }
  }

  DEVICE void finish() {
    UNROLL
    for (int i = 0; i < Own::COUNT; i++) {
      Chunk chunk;
      UNROLL
      for (int c = 0; c < 8; c += 2) chunk.word[c / 2] = Element::pack(value(i, c), value(i, c + 1));
      if (Own::has(i)) store_shared(Own::place(i, buffer), chunk);
    }
  }

  DEVICE static void prepare_reuse() {}

 private:
  using Own = Share<Buffer, CHANNELS>;
  static constexpr int BLOCK = Format::BLOCK ? Format::BLOCK : 1, PER_WORD = 32 / Format::BITS;

  Buffer& buffer;
  u64 codes[Own::COUNT], scales[Own::COUNT];  // for eight channels each; outside V they share one scale

  // Calls visit(i, address_of(its row), its first channel, whether to read it) for each of this thread's chunks.
  template <class Rows, class Address, class Visit>
  DEVICE static void each(const Rows& rows, int first_row, bool wanted, Address address_of, Visit visit) {
    const auto find = [&](int row) -> const void* {
      const Spot spot = rows.spots.template at<BLOCK>(row);
      return wanted && spot.slot.page != Slot::UNREAD ? address_of(spot) : nullptr;
    };
    Own::each_found(find, first_row, [&](int i, u64 row, bool reads) {
      visit(i, reinterpret_cast<const u8*>(row), i % Own::PANELS * 64 + 8 * own_chunk(), reads);
    });
  }

  DEVICE static u64 load_scales(const Scales& all, const u8* row, int channel) {
    if (!IS_V) return row[all.to_block(channel / BLOCK)];
    if (!all.tiled) return load_global_if(reinterpret_cast<const u64*>(row + channel), true);
    u64 bytes = 0;
    UNROLL
    for (int c = 0; c < 8; c++) bytes |= u64{row[all.to_channel(channel) + 16 * c]} << 8 * c;
    return bytes;
  }

  DEVICE float value(int i, int c) const {
    const float code = Format::unpack(static_cast<u32>(codes[i] >> c / PER_WORD * 32), c % PER_WORD);
    if constexpr (Format::BLOCK > 0) return code * Format::scale(static_cast<u32>(scales[i] >> (IS_V ? 8 * c : 0)) & 0xff);
    return code;
  }
};
