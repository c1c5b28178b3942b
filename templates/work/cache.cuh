// Addressing of a paged KV cache, whose page table and lengths are on the device. Whatever those arrays hold, no access
// leaves the cache: bad entries are clamped or skipped, and reported in args.errors.
#pragma once

#include "../core/span.cuh"
#include "../ptx/memory.cuh"

struct CachedKeys {
  static constexpr bool SHARE_A_PAGE = false, HAS_PAGES = true;
  static constexpr u32 BAD_LENGTH = 1, BAD_PAGE = 2, BAD_POSITION = 4;  // the bits of fk_range_error

  DEVICE static void report(const Arguments& args, u32 error, bool when = true) {
    set_bits_atomically(args.errors, error, when && args.errors);
  }

  // Returns sequence b's length as the caller gave it: unclamped, and including any left padding.
  DEVICE static i64 length(const Arguments& args, u32 b) {
    return i64{args.kv_added} + (args.kv_lengths ? args.kv_lengths[b] : 0);
  }

  DEVICE static Span span(const Arguments& args, u32 b) {
    const i64 given = length(args, b);
    const int pad = args.left_pads ? args.left_pads[b] : 0;
    const int end = static_cast<int>(max(min(given, i64{args.kv_len}), i64{0})), start = clamp(pad, 0, end);
    report(args, BAD_LENGTH, end != given || pad < 0);
    return {static_cast<int>(b), start, end - start};
  }

  // A key is found in two steps, look_up and then checked, so that many reads of the page table can be in flight.
  // look_up does not branch. A wanted index must be below args.kv_len.
  DEVICE static Slot look_up(const Arguments& args, int b, int index, bool wanted) {
    const u32 column = quotient(index, args.page_reciprocal);
    const int* const entry = args.page_table + b * args.page_table_pitch + column;
    const int page = load_global_if(entry, wanted && args.page_table, b);
    return {page, wanted ? static_cast<int>(index - column * args.page_size) : -1};
  }

  DEVICE static bool is_paged(const Arguments& args) { return args.page_table; }
  DEVICE static bool begins_run(const Arguments& args, const Slot& slot, u32 keys) {
    return slot.token + keys <= args.page_size;
  }

  DEVICE static Slot checked(const Arguments& args, const Slot& found) {
    bool is_bad = false;
    const Slot slot = checked(args, found, is_bad);
    report_page(args, is_bad);
    return slot;
  }

  // These two are the halves of the `checked` above, so that several keys can share one report.
  DEVICE static void report_page(const Arguments& args, bool is_bad) { report(args, BAD_PAGE, is_bad); }
  DEVICE static Slot checked(const Arguments& args, const Slot& found, bool& is_bad) {
    const bool wanted = found.token >= 0, exists = static_cast<u32>(found.page) < args.pages;
    is_bad |= wanted && !exists;
    return wanted && exists ? found : Slot{Slot::UNREAD, 0};
  }
};
