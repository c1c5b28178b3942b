// Loads a block of K or V whose keys may lie in several pages, or must not all be read. It has the interface of
// load_tma.cuh, but takes a whole warp, which picks one of three paths for each block:
//   TMA for the whole block    if all its keys are readable and contiguous
//   TMA for each strip         if nearly every strip (16 slots of the cache) is readable and contiguous, or wholly
//   unread cp.async, row by row       otherwise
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

  // Finishes all lookups before await_buffer(), so that they overlap the wait for a free stage.
  template <class Block, class Await>
  DEVICE void into(const Arguments& args, const Work& work, Block& block, Barrier& full, const KeyTensor& tensor,
                   Await await_buffer, int channel = 0) const {
    if (!has_short_pages(args) && load_boxes(args, work, block, full, tensor, channel, await_buffer)) return;
    Slot slots[RUNS];
    UNROLL
    for (int i = 0; i < RUNS; i++) slots[i] = found[i];
    if (!has_short_pages(args)) look_up_rows(args, work, slots);
    copy_block(args, work, slots, block, full, tensor.rows.from_channel(channel), await_buffer);
  }

 private:
  static constexpr int RUNS = (ROWS + 31) / 32, STRIP = 16, STRIPS = ROWS / STRIP;
  static constexpr int ROW_LANES = IS_WIDE ? 8 : 4, SLAB = 32 / ROW_LANES;
  static constexpr u32 WHOLE = (1 << STRIP) - 1;

  Slot found[RUNS] = {};
  int first_key;

  DEVICE static bool has_short_pages(const Arguments& args) {
    return KeyStore::is_paged(args) && !KeyStore::begins_run(args, {}, STRIP);
  }

  // Takes one of the two paths by TMA, or returns false if neither suits the block.
  template <class Block, class Await>
  DEVICE bool load_boxes(const Arguments& args, const Work& work, Block& block, Barrier& full, const KeyTensor& tensor,
                         int channel, Await await_buffer) const {
    // Each mask has a bit for each key of this lane's strip.
    const int row = strip_row(args, work, lane_index()), head = uniform(work.kv_head);
    const u32 inside = bits_between(-row, ROWS - row), readable = inside & readable_in_strip(args, work, row);
    const Slot slot = KeyStore::checked(args, {found[0].page, readable && readable == inside ? found[0].token : -1});
    const bool is_read_once = reads_keys_once(args, work);
    const auto strip = [&](int i) { return Slot{shuffle(slot.page, i), shuffle(slot.token, i)}; };
    if (!any_lane(readable != inside || (lane_index() == 0 && !KeyStore::begins_run(args, found[0], ROWS)))) {
      const Slot first = strip(0);
      if (IS_WIDE && !is_read_once && elect_lane()) Block::prefetch_rows(tensor.blocks, first, head, channel);
      await_buffer();
      if (elect_lane())
        full.arrive_expecting(sizeof(block)),
            block.load_rows(full, tensor.blocks, 0, first, head, channel, is_read_once);
      return true;
    }

    // The page of a strip that is not to be read lies outside the tensor, so TMA gives zeros.
    const bool is_box =
        inside == WHOLE && (!readable || (readable == WHOLE && KeyStore::begins_run(args, found[0], STRIP)));
    const u32 boxes = lanes_where(is_box), broken = lanes_where(inside && !is_box);
    if (count_bits(broken) > 2) return false;
    Slot firsts[STRIPS];
    const int skipped = strip_row(args, work, 0) < 0;  // a strip that begins before the block is no box
    if (broken) {
      copy_broken(args, work, block, tensor.rows.from_channel(channel), broken, await_buffer);
      full.expect_copies();
    }
    UNROLL
    for (int i = 0; i < STRIPS; i++) firsts[i] = strip(i + skipped);
    if (IS_WIDE && !is_read_once && is_box && readable) Block::prefetch_rows(tensor.strips, slot, head, channel);
    if (IS_WIDE) sync_warp();
    if (!broken) await_buffer();
    if (elect_lane()) {
      full.arrive_expecting(count_bits(boxes) * (sizeof(block) / STRIPS));
      const int first_row = strip_row(args, work, skipped);
      UNROLL
      for (int i = 0; i < STRIPS; i++) {
        if (boxes >> skipped & 1 << i)
          block.load_rows(full, tensor.strips, first_row + STRIP * i, firsts[i], head, channel, is_read_once);
      }
    }
    return true;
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

  // Copies the one or two strips whose bits are set in `broken`. Each half of the warp looks up the keys of one.
  template <class Block, class Await>
  DEVICE void copy_broken(const Arguments& args, const Work& work, Block& block, const Strided<u16>& rows, u32 broken,
                          Await await_buffer) const {
    const u32 own = lane_index() < STRIP ? broken : broken & (broken - 1);
    const int row = strip_row(args, work, count_bits(~own & (own - 1))) + lane_index() % STRIP;
    const u64 address = address_of(rows, KeyStore::checked(args, look_up_row(args, work, row)), work.kv_head);
    await_buffer();
    NO_UNROLL
    for (int slab = 0; slab < STRIP * count_bits(broken); slab += SLAB) {
      const u32 lane_row = shuffle(row, slab + slab_row());
      const u64 lane_address = shuffle_wide(address, slab + slab_row());
      if (lane_row < ROWS) copy_row(block, 0, place_of(lane_row), lane_address);
    }
  }

  // Copies every row. The warp does not wait for the copies; `full` does.
  template <class Block, class Await>
  DEVICE static void copy_block(const Arguments& args, const Work& work, const Slot (&slots)[RUNS], Block& block,
                                Barrier& full, const Strided<u16>& rows, Await await_buffer) {
    u64 addresses[RUNS];
    bool is_bad = false;
    UNROLL
    for (int i = 0; i < RUNS; i++)
      addresses[i] = address_of(rows, KeyStore::checked(args, slots[i], is_bad), work.kv_head);
    KeyStore::report_page(args, is_bad);
    const bool prefetches = IS_WIDE && !reads_keys_once(args, work);
    UNROLL
    for (int i = 0; prefetches && i < RUNS * Block::PANELS; i++) {
      if (addresses[i % RUNS]) prefetch_to_l2(reinterpret_cast<const char*>(addresses[i % RUNS]) + i / RUNS * 128);
    }
    await_buffer();
    const u32 place = opaque(place_of(slab_row()));
    UNROLL
    for (int run = 0; run < RUNS; run++) {
      UNROLL_BY(ROWS > 64 || IS_WIDE ? 4
                                     : 1)  // short blocks go with three consumers, which leave this warp few registers
      for (int slab = 0; slab < min(32, ROWS - 32 * run); slab += SLAB) {
        copy_row(block, 32 * run + slab, place, shuffle_wide(addresses[run], slab + slab_row()));
      }
    }
    full.expect_copies();
    sync_warp();
    full.arrive(lane_index() == 0);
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
