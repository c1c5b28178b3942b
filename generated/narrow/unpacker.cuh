// An Unpacker is a Loader that dequantises a narrow tensor which the GPU does not multiply directly. Codes and scales
// wait in registers, and go to shared memory as 16-bit elements, which hold a code times its scale exactly.
#pragma once

#include "../families/warp/source.cuh"
#include "../work/key_rows.cuh"
#include "formats.cuh"
#include "scales.cuh"

// A Spot locates a row of a tensor, or no row if the page is Slot::UNREAD. For V, `block` is the row's block of scales.
struct Spot {
  Slot slot;
  int head, block;
};

// QuerySpots locates the rows of a tile of Q.
struct QuerySpots {
  const Arguments& args;
  const Work& work;

  template <int BLOCK>
  DEVICE Spot at(int row) const {
    const Span queries = work.sequence.queries(args);
    const int query = packing_of(args).query(row), head = work.head + packing_of(args).member(row);
    return {{queries.has(query) ? queries.batch : Slot::UNREAD, queries.start + query}, head, 0};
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

// A thread takes the codes of 16 channels at once, so four lanes cover a row of up to 64.
template <class Buffer, int CHANNELS>
using CodeShare = Share<Buffer, CHANNELS / 2, CHANNELS <= 64 ? 4 : 8>;

template <class Format, bool IS_V, class Buffer, int CHANNELS, class Unpacked = Element>
class Unpacker {
 public:
  DEVICE explicit Unpacker(Buffer& buffer) : buffer(buffer) {}

  template <class Rows>
  DEVICE void fetch(const Rows& rows, int first_row, bool wanted = true) {
    each_code(rows, first_row, wanted,
              [&](int i, const u8* from, bool reads) { codes[i] = load<Format::BITS>(from, reads); });
    if constexpr (Format::BLOCK > 0) {
      const auto scales_of = [&](const Spot& spot) {
        return IS_V ? rows.scales.of_block(spot.slot.page, spot.block, spot.head)
                    : rows.scales.of_token(spot.slot.page, spot.slot.token, spot.head);
      };
      each(rows, first_row, wanted, scales_of, [&](int i, const u8* row, int channel, bool reads) {
        scales[i] = reads ? load_scales(rows.scales, row, channel) : Chunk{};
      });
    }
  }

  DEVICE void finish() {
    UNROLL
    for (int i = 0; i < 2 * Own::COUNT; i++) {
      Chunk chunk;
      UNROLL
      for (int c = 0; c < 8; c += 2) chunk.word[c / 2] = pair(i / 2, i % 2 * 8 + c);
      const int panel = first_channel(i / 2) / 64, first_row = i / 2 / Own::PANELS * Own::ROWS_AT_ONCE;
      char* const to = buffer.chunk(Own::own_row(), Own::own_chunk() % 4 * 2, first_row, i % 2);
      if (Own::has(i / 2) && first_channel(i / 2) < CHANNELS) store_shared(to + panel * sizeof(buffer.panel[0]), chunk);
    }
  }

  DEVICE static void prepare_reuse() {}

 protected:
  using Own = CodeShare<Buffer, CHANNELS>;
  static constexpr int BLOCK = Format::BLOCK ? Format::BLOCK : 1, PER_WORD = 32 / Format::BITS;

  Buffer& buffer;
  Chunk codes[Own::COUNT], scales[Own::COUNT];  // in Q and K, a thread's 16 channels share one scale

  DEVICE static int first_channel(int i) { return i % Own::PANELS * 128 + 16 * Own::own_chunk(); }

  // Loads BITS bits for each of 16 channels.
  template <int BITS>
  DEVICE static Chunk load(const u8* from, bool reads) {
    if (BITS == 8) return load_global_if(reinterpret_cast<const Chunk*>(from), reads);
    const u64 bits = load_global_if(reinterpret_cast<const u64*>(from), reads);
    return {{static_cast<u32>(bits), static_cast<u32>(bits >> 32)}};
  }

  // For each of this thread's chunks i, calls visit(i, address_of(its row), its first channel, whether to read it).
  template <class Rows, class Address, class Visit>
  DEVICE static void each(const Rows& rows, int first_row, bool wanted, Address address_of, Visit visit) {
    const auto find = [&](int row) -> const void* {
      const Spot spot = rows.spots.template at<BLOCK>(row);
      return wanted && spot.slot.page != Slot::UNREAD ? address_of(spot) : nullptr;
    };
    Own::each_found(find, first_row, [&](int i, u64 row, bool reads) {
      visit(i, reinterpret_cast<const u8*>(row), first_channel(i), reads);
    });
  }

  template <class Rows, class Visit>
  DEVICE static void each_code(const Rows& rows, int first_row, bool wanted, Visit visit) {
    const auto codes_of = [&](const Spot& spot) { return rows.codes.row(spot.slot.page, spot.slot.token, spot.head); };
    each(rows, first_row, wanted, codes_of,
         [&](int i, const u8* row, int channel, bool reads) { visit(i, row + channel * Format::BITS / 8, reads); });
  }

  DEVICE static Chunk load_scales(const Scales& all, const u8* row, int channel) {
    if (!IS_V) return {{row[all.to_block(channel / BLOCK)]}};
    if (!all.tiled) return load<8>(row + channel, true);
    Chunk bytes = {};
    UNROLL
    for (int c = 0; c < 16; c++) bytes.word[c / 4] |= u32{row[all.to_channel(channel) + 16 * c]} << c % 4 * 8;
    return bytes;
  }

  DEVICE u32 pair(int i, int c) const {
    if constexpr (Format::BLOCK == 0) return unpack_pair<Format, Unpacked>(codes[i].word[c / 4], c / 2 % 2);
    return Unpacked::pack(value(i, c), value(i, c + 1));
  }

  DEVICE float value(int i, int c) const {
    const float code = Format::unpack(codes[i].word[c / PER_WORD], c % PER_WORD);
    const int scale = IS_V ? c : 0;
    if constexpr (Format::BLOCK > 0) return code * Format::scale(scales[i].word[scale / 4] >> scale % 4 * 8 & 0xff);
    return code;
  }
};
