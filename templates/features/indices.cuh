// Token-sparse attention: each query is a sequence of its own, whose keys are the cache slots that its list names. An
// entry of -1 is no key. So is one outside the cache, which the loaders report.
#pragma once

#include "../work/cache.cuh"
#include "../work/work.cuh"

DEVICE int read_entry(const Arguments& args, int b, int index, bool wanted) {
  return load_global_if(args.indices + b * args.indices_pitch + index, wanted, -1);
}

DEVICE bool names_a_key(const Arguments& args, int entry) { return static_cast<u32>(entry) < args.cache_slots; }

// The KeyStore, with the interface of CachedKeys. Between look_up and checked, a Slot's `page` holds the whole entry.
struct ListedKeys : CachedKeys {
  DEVICE static Slot look_up(const Arguments& args, int b, int index, bool wanted) {
    return {read_entry(args, b, index, wanted), 0};
  }

  DEVICE static bool is_paged(const Arguments& /*args*/) { return true; }
  DEVICE static bool begins_run(const Arguments& /*args*/, const Slot& /*slot*/, u32 /*keys*/) { return false; }

  DEVICE static Slot checked(const Arguments& args, const Slot& found, bool& is_bad) {
    const int entry = found.page, page = static_cast<int>(quotient(entry, args.page_reciprocal));
    is_bad |= !names_a_key(args, entry) && entry != -1;
    return names_a_key(args, entry) ? Slot{page, static_cast<int>(entry - page * args.page_size)}
                                    : Slot{Slot::UNREAD, 0};
  }

  DEVICE static Slot checked(const Arguments& args, const Slot& found) {
    bool is_bad = false;
    const Slot slot = checked(args, found, is_bad);
    report_page(args, is_bad);
    return slot;
  }
};

// The filter that hides the entries which name no key. Each lane loads one entry of every 32.
template <class Where>
class Listed {
 public:
  DEVICE Listed(const Arguments& args, const Work& work, const Where& place) : args(args) {
    const Span keys = work.sequence.keys(args);
    UNROLL
    for (int w = 0; w < Where::WORDS; w++) {
      const int key = place.first_column + 32 * w + lane_index();
      words[w] = read_entry(args, keys.batch, keys.start + key, keys.has(key));
    }
  }

  // This turns the entries into bits. The constructor does not, since that would wait for the loads.
  DEVICE bool is_mixed() const {
    u32 all = ~0u;
    UNROLL
    for (u32& word : words) all &= word = lanes_where(names_a_key(args, static_cast<int>(word)));
    return all != ~0u;
  }

  DEVICE bool hides(int i) const { return !Where::bit(words[Where::Scores::column_of(i) / 32], i); }

 private:
  const Arguments& args;
  mutable u32 words[Where::WORDS];
};
