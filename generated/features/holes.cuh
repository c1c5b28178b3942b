// The filter for a key padding mask: a bit for each key says whether it is valid. A "hole" is a key that is not.
#pragma once

#include "../work/work.cuh"

// The word that holds a key's bit, and the bit's place in it. Past the last key the word is arbitrary, but in bounds.
struct ValidWord {
  u32 bits, shift;

  ValidWord() = default;
  DEVICE ValidWord(const Arguments& args, const Work& work, int key) {
    const Span keys = work.sequence.keys(args);
    const u32 index = static_cast<u32>(keys.start) + key;
    bits = args.valid_keys[keys.batch * args.valid_keys_pitch + min(index, static_cast<u32>(args.last_key)) / 32];
    shift = index % 32;
  }

  DEVICE bool is_set() const { return bits >> shift & 1; }
};

DEVICE bool is_valid(const Arguments& args, const Work& work, int key) { return ValidWord(args, work, key).is_set(); }

template <class Where>
class Holes {
  using Scores = typename Where::Scores;
  static constexpr int COUNT = Where::OF_KEYS ? Scores::ROWS : Where::WORDS;

 public:
  // Loads a word for each row if the rows are keys. Otherwise it loads one for each 32 columns, and one more, since a
  // block may begin at any bit.
  DEVICE Holes(const Arguments& args, const Work& work, const Where& place) {
    UNROLL
    for (int n = 0; n < COUNT + !Where::OF_KEYS; n++) {
      words[n] = {args, work, Where::OF_KEYS ? place.rows[n] : place.first_column + 32 * n};
    }
  }

  DEVICE bool is_mixed() const {
    u32 valid = ~0u;
    UNROLL
    for (int n = 0; n < COUNT; n++) valid &= Where::OF_KEYS ? row_bits(n) : column_bits(n);
    return any_lane(valid != ~0u);
  }

  DEVICE bool hides(int i) const {
    return Where::OF_KEYS ? !row_bits(Scores::row_of(i)) : !Where::bit(column_bits(Scores::column_of(i) / 32), i);
  }

 private:
  ValidWord words[COUNT + 1];

  DEVICE u32 row_bits(int r) const { return words[r].is_set() ? ~0u : 0u; }
  DEVICE u32 column_bits(int w) const { return (u64{words[w + 1].bits} << 32 | words[w].bits) >> words[0].shift; }
};

// The forward's filter does the same with one load, into one register. Lane n holds the n-th word that overlaps the
// block, and the lanes share their words only if one has a hole. So it cannot test one score alone.
template <class Where>
class HolesInLanes {
  using Scores = typename Where::Scores;

 public:
  DEVICE HolesInLanes(const Arguments& args, const Work& work, const Where& place)
      : own(args, work, place.first_column + min(32 * lane_index(), Scores::WIDTH - 1)),
        first(work.sequence.keys(args).start + place.first_column) {}

  DEVICE bool is_mixed() const { return any_lane(own.bits != ~0u); }

  DEVICE friend void hide(Scores& scores, const HolesInLanes& holes) {
    UNROLL
    for (int w = 0; w < Where::WORDS; w++) {
      const u32 valid = (u64{holes.word(w + 1)} << 32 | holes.word(w)) >> holes.first % 32;
      UNROLL
      for (int i = 0; i < Scores::COUNT; i++) {
        if (Scores::column_of(i) / 32 == w && !Where::bit(valid, i)) scores.value[i] = minus_infinity();
      }
    }
  }

 private:
  ValidWord own;
  u32 first;  // the index of the block's first bit

  DEVICE u32 word(int n) const { return shuffle(static_cast<int>(own.bits), n); }
};
