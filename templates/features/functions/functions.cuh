// The filter and the score modifier that call a user's functions. The kernel's own file defines those first
// (functions.cu.in). Each is called once for each score, and the compiler computes only once what depends on the row or
// the column alone.
#pragma once

#include "../../ptx/memory.cuh"
#include "../../work/work.cuh"
#include "bounds.cuh"

// The functions' q is a query's index plus this, so that it counts from the sequence's first key.
DEVICE int query_shift(const Arguments& args, const Work& work) {
  return static_cast<int>(args.shift + work.sequence.corner(args));
}

// Returns the bounds of a mask over ranges of heads, and of a Side's rows and columns.
template <class Function, bool OF_KEYS>
DEVICE functions::Bounds mask_bounds(const Arguments& args, const Work& work, functions::Bounds heads,
                                     functions::Bounds rows, functions::Bounds columns) {
  const functions::Bounds queries = functions::add(OF_KEYS ? columns : rows, query_shift(args, work));
  return Function::bounds(args, work.sequence.batch, heads, queries, OF_KEYS ? rows : columns);
}

// Gives the arguments b, h, q and k of each value of a fragment.
template <class Where>
class Indices {
 public:
  DEVICE Indices(const Arguments& args, const Work& work, const Where& place)
      : place(place), batch(work.sequence.batch), first_head(work.head), shift(query_shift(args, work)) {
    // No key is negative. Once the compiler knows that, it drops the tests of signs from divisions and lookups.
    if (!Where::OF_KEYS) this->place.first_column &= functions::MOST_INT;
  }

  DEVICE int b() const { return batch; }
  DEVICE int h(int i) const { return first_head + place.members[Where::Scores::row_of(i)]; }
  DEVICE int q(int i) const { return functions::add(place.query(i), shift); }
  DEVICE int k(int i) const { return place.key(i); }

  // Returns q - k as a constant added to a value of the row.
  DEVICE int lead(int i) const {
    const int row = place.rows[Where::Scores::row_of(i)], column = place.column(0),
              offset = Where::Scores::column_of(i);
    return Where::OF_KEYS ? functions::add(functions::add(column - row, shift), offset)
                          : functions::sub(functions::add(row - column, shift), offset);
  }

 private:
  Where place;
  int batch, first_head, shift;
};

// With IS_SURVEYED, the Path knows which blocks the mask shows whole. Otherwise each warp finds that from the bounds.
template <class Function, class Side, class Where, bool IS_SURVEYED>
class MaskFunction {
  using Scores = typename Where::Scores;

 public:
  DEVICE MaskFunction(const Arguments& args, const Work& work, const Where& place)
      : args(args), work(work), place(place) {
    if constexpr (IS_SURVEYED) {
      shows_all = Path<Side>(args, work).shows_all(place.first_column);
    } else {
      functions::Bounds rows = place.rows[0], heads = place.head(work, 0);
      UNROLL
      for (int r = 1; r < Scores::ROWS; r++) {
        rows = functions::joined(rows, place.rows[r]), heads = functions::joined(heads, place.head(work, r));
      }
      const functions::Bounds columns(place.first_column, place.first_column + Scores::WIDTH - 1);
      shows_all = mask_bounds<Function, Where::OF_KEYS>(args, work, heads, rows, columns).low;
    }
  }

  DEVICE bool is_mixed() const { return any_lane(!shows_all); }
  DEVICE bool hides(int i) const { return hides(Indices<Where>(args, work, place), i); }

  // The rows seem to change, or else the compiler would keep all that follows from them in registers for the whole
  // tile.
  DEVICE friend void hide(Scores& scores, const MaskFunction& mask) {
    Where place = mask.place;
    const int zero = static_cast<int>(opaque(0u));
    UNROLL
    for (int& row : place.rows) row += zero;
    const Indices<Where> at(mask.args, mask.work, place);
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) {
      if (mask.hides(at, i)) scores.value[i] = minus_infinity();
    }
  }

 private:
  const Arguments& args;
  const Work& work;
  Where place;
  bool shows_all;

  DEVICE bool hides(const Indices<Where>& at, int i) const {
    return !Function::shows(args, at.b(), at.h(i), at.q(i), at.k(i), at.lead(i));
  }
};

template <class Function, class Where>
class ScoreFunction {
 public:
  DEVICE ScoreFunction(const Arguments& args, const Work& work, const Where& place) : at(args, work, place) {}

  DEVICE float apply(const Arguments& args, float score, int i, float& derivative) const {
    given[i] = score;
    return Function::of(args, score, at.b(), at.h(i), at.q(i), at.k(i), at.lead(i), derivative);
  }

  DEVICE void learn_inputs(const Arguments& args, int i, float d_score, functions::PendingSum* sums) const {
    Function::learn(args, given[i], at.b(), at.h(i), at.q(i), at.k(i), at.lead(i), d_score, sums);
  }

 private:
  Indices<Where> at;
  mutable float given[Where::Scores::COUNT];  // these take registers only if an input's gradient depends on them
};
