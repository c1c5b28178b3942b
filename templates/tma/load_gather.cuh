// Loads a block of K or V whose keys may lie in several pages, or must not all be read. It has the interface of
// load_tma.cuh, but takes a whole warp, which picks one of three paths for each block:
//   TMA for the whole block    if all its keys are readable and contiguous
//   TMA for each strip         if nearly every strip (16 slots) is readable and contiguous, or wholly unread
//   cp.async, row by row       otherwise
// The second path leaves two "broken" strips to cp.async, such as those where a sequence or a block begins and ends.
// Keys that must not be read become zeros.
#pragma once

#include "../ptx/memory.cuh"
#include "../work/key_rows.cuh"
#include "tile.cuh"

// K or V as each of the three paths addresses it.
struct KeyTensor {
  const TensorMap &blocks, &strips;
  const Strided<u16>& rows;
};

// A buffer that is to get a block of a tensor, from `channel` on. await_buffer() returns once the buffer is free.
template <class Block, class Await>
struct Destination {
  Block& block;
  Barrier& full;
  KeyTensor tensor;
  Await await_buffer;
  int channel = 0;
};

template <class Block, class Await>
Destination(Block&, Barrier&, KeyTensor, Await) -> Destination<Block, Await>;

// IS_WIDE suits heads of over 256 channels. Their buffers are freed only just before they are needed again, so a block
// is prefetched into L2 while it waits; but not for a sequence of one tile, which is bound by memory and would lose by
// that. And eight lanes copy a row, in whole lines of 128 bytes. With shorter rows the warp is bound by instruction
// issue, so only four share a row and its address.
template <int ROWS, bool IS_WIDE = false>
class KeyLoad {
 public:
  static constexpr bool TAKES_A_WARP = true;

  // Starts the page lookups, and does not wait for them. Lane i takes strip i or, if pages are shorter than a strip,
  // one key in every run of 32.
  DEVICE KeyLoad(const Arguments& args, const Work& work, int first_key) : first_key(first_key) {
    if (has_short_pages(args)) {
      look_up_rows(args, work, found);
      return;
    }
    const int row = strip_row(args, work, lane_index()), key = first_key + max(row, 0);
    found[0] = look_up(args, work, key, row < ROWS && work.sequence.keys(args).has(key));
  }

  template <class Block, class Await>
  DEVICE void into(const Arguments& args, const Work& work, Block& block, Barrier& full, const KeyTensor& tensor,
                   Await await_buffer, int channel = 0) const {
    into_each(args, work, Destination<Block, Await>{block, full, tensor, await_buffer, channel});
  }

  // Loads the same keys into each Destination in turn. The lookups finish first, so they overlap the wait for a buffer.
  template <class... Destinations>
  DEVICE void into_each(const Arguments& args, const Work& work, const Destinations&... to) const {
    if (!has_short_pages(args) && load_boxes(args, work, to...)) return;
    Slot slots[RUNS];
    UNROLL
    for (int i = 0; i < RUNS; i++) slots[i] = found[i];
    if (!has_short_pages(args)) look_up_rows(args, work, slots);
    bool is_bad = false;
    UNROLL
    for (Slot& slot : slots) slot = KeyStore::checked(args, slot, is_bad);
    KeyStore::report_page(args, is_bad);
    (copy_block(args, work, slots, to), ...);
  }

 private:
  static constexpr int RUNS = (ROWS + 31) / 32, STRIP = 16, STRIPS = ROWS / STRIP;
  static constexpr int ROW_LANES = IS_WIDE ? 8 : 4, SLAB = 32 / ROW_LANES;
  static constexpr int STRIPS_AT_ONCE = 4;  // the slots of more would not fit the warp's registers
  static constexpr u32 WHOLE = (1 << STRIP) - 1;

  // How a block is cut into strips. `boxes` and `broken` have a bit for each strip.
  struct Strips {
    Slot own;  // the first key of this lane's strip
    u32 boxes, broken;
    int broken_row;  // each half of the warp looks up the keys of one broken strip
    Slot broken_slot;
  };

  Slot found[RUNS] = {};
  int first_key;

  DEVICE static bool has_short_pages(const Arguments& args) {
    return KeyStore::is_paged(args) && !KeyStore::begins_run(args, {}, STRIP);
  }

  // Takes one of the two paths by TMA, or returns false if neither suits the block.
  template <class... Destinations>
  DEVICE bool load_boxes(const Arguments& args, const Work& work, const Destinations&... to) const {
    // Each mask has a bit for each key of this lane's strip.
    const int row = strip_row(args, work, lane_index());
    const u32 inside = bits_between(-row, ROWS - row), readable = inside & readable_in_strip(args, work, row);
    const Slot slot = KeyStore::checked(args, {found[0].page, readable && readable == inside ? found[0].token : -1});
    if (!any_lane(readable != inside || (lane_index() == 0 && !KeyStore::begins_run(args, found[0], ROWS)))) {
      const Slot first = slot_of_lane(slot, 0);
      (load_whole(args, work, first, to), ...);
      return true;
    }

    // The page of a strip that is not to be read lies outside the tensor, so TMA gives zeros.
    const bool is_box =
        inside == WHOLE && (!readable || (readable == WHOLE && KeyStore::begins_run(args, found[0], STRIP)));
    Strips strips = {slot, lanes_where(is_box), lanes_where(inside && !is_box), 0, {}};
    if (count_bits(strips.broken) > 2) return false;
    if (strips.broken) {
      const u32 own = lane_index() < STRIP ? strips.broken : strips.broken & (strips.broken - 1);
      strips.broken_row = strip_row(args, work, count_bits(~own & (own - 1))) + lane_index() % STRIP;
      strips.broken_slot = KeyStore::checked(args, look_up_row(args, work, strips.broken_row));
    }
    (load_strips(args, work, strips, to), ...);
    return true;
  }

  DEVICE static Slot slot_of_lane(const Slot& slot, int lane) {
    return {shuffle(slot.page, lane), shuffle(slot.token, lane)};
  }

  template <class Block, class Await>
  DEVICE static void load_whole(const Arguments& args, const Work& work, const Slot& first,
                                const Destination<Block, Await>& to) {
    const int head = uniform(work.kv_head);
    const bool is_read_once = reads_keys_once(args, work);
    if (IS_WIDE && !is_read_once && elect_lane()) Block::prefetch_rows(to.tensor.blocks, first, head, to.channel);
    to.await_buffer();
    if (!elect_lane()) return;
    to.full.arrive_expecting(sizeof(Block));
    to.block.load_rows(to.full, to.tensor.blocks, 0, first, head, to.channel, is_read_once);
  }

  template <class Block, class Await>
  DEVICE void load_strips(const Arguments& args, const Work& work, const Strips& strips,
                          const Destination<Block, Await>& to) const {
    const int head = uniform(work.kv_head);
    const bool is_read_once = reads_keys_once(args, work);
    const int skipped = strip_row(args, work, 0) < 0;  // a strip that begins before the block is no box
    if (strips.broken) copy_broken(work, strips, to);
    if (IS_WIDE && !is_read_once && strips.boxes >> lane_index() & 1 && strips.own.page != Slot::UNREAD) {
      Block::prefetch_rows(to.tensor.strips, strips.own, head, to.channel);
    }
    if (IS_WIDE) sync_warp();
    UNROLL
    for (int first = 0; first < STRIPS; first += STRIPS_AT_ONCE) {
      Slot slots[STRIPS_AT_ONCE];
      UNROLL
      for (int i = first; i < min(first + STRIPS_AT_ONCE, STRIPS); i++)
        slots[i - first] = slot_of_lane(strips.own, i + skipped);
      if (first == 0 && !strips.broken) to.await_buffer();
      if (!elect_lane()) continue;
      if (first == 0) to.full.arrive_expecting(count_bits(strips.boxes) * (sizeof(Block) / STRIPS));
      UNROLL
      for (int i = first; i < min(first + STRIPS_AT_ONCE, STRIPS); i++) {
        if (!(strips.boxes >> skipped & 1 << i)) continue;
        const int row = strip_row(args, work, skipped) + STRIP * i;
        to.block.load_rows(to.full, to.tensor.strips, row, slots[i - first], head, to.channel, is_read_once);
      }
    }
  }

  DEVICE static u32 bits_between(int begin, int end) { return low_bits(end) & ~low_bits(begin) & WHOLE; }

  // Returns the row of the block at which strip i begins. Strips are aligned in the cache, so that pages do not cut
  // them; under a window or left padding, the first therefore begins before the block.
  DEVICE int strip_row(const Arguments& args, const Work& work, int i) const {
    const u32 first_slot = work.sequence.keys(args).start + first_key;
    return STRIP * i - (KeyStore::is_paged(args) ? first_slot % STRIP : 0);
  }

  DEVICE u32 readable_in_strip(const Arguments& args, const Work& work, int row) const {
    const int key = first_key + row;
    if (READS_ALL_KEYS) return bits_between(first_readable(args, work) - key, work.sequence.keys(args).count - key);
    constexpr int WORDS = KeyStore::HAS_PAGES ? ROWS / 32 + 1 : RUNS;
    bool reads[WORDS];
    UNROLL
    for (int i = 0; i < WORDS; i++)
      reads[i] = may_read(args, work, first_key + strip_row(args, work, 2 * i) + lane_index());
    u32 own = 0;
    UNROLL
    for (int i = 0; i < WORDS; i++) {
      const u32 bits = lanes_where(reads[i]);
      own = lane_index() / 2 == i ? bits : own;
    }
    return own >> lane_index() % 2 * STRIP;
  }

  DEVICE Slot look_up_row(const Arguments& args, const Work& work, int row) const {
    return look_up(args, work, first_key + row, static_cast<u32>(row) < ROWS && may_read(args, work, first_key + row));
  }

  DEVICE void look_up_rows(const Arguments& args, const Work& work, Slot (&slots)[RUNS]) const {
    UNROLL
    for (int i = 0; i < RUNS; i++) slots[i] = look_up_row(args, work, 32 * i + lane_index());
  }

  // Returns null for an unread key, with no branch.
  DEVICE static u64 address_of(const Strided<u16>& rows, const Slot& slot, int head) {
    const u64 offset =
        static_cast<u32>(slot.page) * (2 * rows.batch_stride) + static_cast<u32>(slot.token) * (2 * rows.token_stride);
    return (reinterpret_cast<u64>(rows.row(0, 0, head)) + offset) * (slot.page != Slot::UNREAD);
  }

  template <class Block, class Await>
  DEVICE static void copy_broken(const Work& work, const Strips& strips, const Destination<Block, Await>& to) {
    const u64 address = address_of(to.tensor.rows.from_channel(to.channel), strips.broken_slot, work.kv_head);
    to.await_buffer();
    NO_UNROLL
    for (int slab = 0; slab < STRIP * count_bits(strips.broken); slab += SLAB) {
      const u32 lane_row = shuffle(strips.broken_row, slab + slab_row());
      const u64 lane_address = shuffle_wide(address, slab + slab_row());
      if (lane_row < ROWS) copy_row(to.block, 0, place_of(lane_row), lane_address);
    }
    to.full.expect_copies();
  }

  // Copies every row. The warp does not wait for the copies; `full` does.
  template <class Block, class Await>
  DEVICE static void copy_block(const Arguments& args, const Work& work, const Slot (&slots)[RUNS],
                                const Destination<Block, Await>& to) {
    const Strided<u16> rows = to.tensor.rows.from_channel(to.channel);
    const bool prefetches = IS_WIDE && !reads_keys_once(args, work);
    UNROLL
    for (int i = 0; prefetches && i < RUNS * Block::PANELS; i++) {
      const u64 address = address_of(rows, slots[i % RUNS], work.kv_head);
      if (address) prefetch_to_l2(reinterpret_cast<const char*>(address) + i / RUNS * 128);
    }
    to.await_buffer();
    const u32 place = opaque(place_of(slab_row())), own_row = opaque(slab_row());
    UNROLL
    for (int run = 0; run < RUNS; run++) {
      const u64 address = address_of(rows, slots[run], work.kv_head);
      // Short blocks go with three consumers, which leave this warp few registers.
      UNROLL_BY(ROWS > 64 || IS_WIDE ? 4 : 1)
      for (int slab = 0; slab < min(32, ROWS - 32 * run); slab += SLAB) {
        copy_row(to.block, 32 * run + slab, place, shuffle_wide(address, slab + own_row));
      }
    }
    to.full.expect_copies();
    sync_warp();
    to.full.arrive(lane_index() == 0);
  }

  // The warp copies a "slab" of SLAB rows at a time. Each eight lanes write to different banks.
  DEVICE static u32 slab_row() { return static_cast<u32>(lane_index()) / 8 + (ROW_LANES == 4 ? lane_index() & 4 : 0); }
  DEVICE static u32 lane_chunk() { return static_cast<u32>(lane_index()) % ROW_LANES; }
  DEVICE static u32 place_of(u32 row) { return row * 128 + (lane_chunk() ^ row % 8) * 16; }

  // Copies this lane's chunks of one row. Channels are zero-padded to a multiple of 16.
  template <int COLUMNS>
  DEVICE static void copy_row(Tile<ROWS, COLUMNS>& block, int slab, u32 place, u64 address) {
    constexpr bool IS_WHOLE = COLUMNS % (8 * ROW_LANES) == 0;
    const u16* const from = reinterpret_cast<const u16*>(address + 16 * lane_chunk());
    UNROLL
    for (u32 first = 0; first < COLUMNS; first += 8 * ROW_LANES) {
      const u32 channel = first + 8 * lane_chunk();
      char* const to = &block.panel[first / 64][slab * 128] + (place ^ first % 64 * 2 ^ (SLAB < 8 ? slab % 8 * 16 : 0));
      if (IS_WHOLE || channel < (COLUMNS + 15) / 16 * 16) {
        copy_async(to, from + first, address && (IS_WHOLE || channel < COLUMNS));
      }
    }
  }
};
