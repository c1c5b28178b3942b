// The filter and the score modifier that call a user's functions. The kernel's own file defines those first
// (functions.cu.in). Each is called once for each score, and the compiler computes only once what depends on the row or
// the column alone.
#pragma once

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
      : place(place), batch(work.sequence.batch), first_head(work.head), shift(query_shift(args, work)) {}

  DEVICE int b() const { return batch; }
  DEVICE int h(int i) const { return first_head + place.members[Where::Scores::row_of(i)]; }
  DEVICE int q(int i) const { return functions::add(place.query(i), shift); }
  DEVICE int k(int i) const { return place.key(i); }

 private:
  Where place;
  int batch, first_head, shift;
};

template <class Function, class Where>
class MaskFunction {
  using Scores = typename Where::Scores;

 public:
  DEVICE MaskFunction(const Arguments& args, const Work& work, const Where& place) : args(args), at(args, work, place) {
    functions::Bounds rows = place.rows[0], heads = place.head(work, 0);
    UNROLL
    for (int r = 1; r < Scores::ROWS; r++) {
      rows = functions::joined(rows, place.rows[r]), heads = functions::joined(heads, place.head(work, r));
    }
    const functions::Bounds columns(place.first_column, place.first_column + Scores::WIDTH - 1);
    shows_all = mask_bounds<Function, Where::OF_KEYS>(args, work, heads, rows, columns).low;
  }

  DEVICE bool is_mixed() const { return any_lane(!shows_all); }
  DEVICE bool hides(int i) const { return !Function::shows(args, at.b(), at.h(i), at.q(i), at.k(i)); }

 private:
  const Arguments& args;
  Indices<Where> at;
  bool shows_all;
};

template <class Function, class Where>
class ScoreFunction {
 public:
  DEVICE ScoreFunction(const Arguments& args, const Work& work, const Where& place) : at(args, work, place) {}

  DEVICE float apply(const Arguments& args, float score, int i, float& derivative) const {
    given[i] = score;
    return Function::of(args, score, at.b(), at.h(i), at.q(i), at.k(i), derivative);
  }

  DEVICE void learn_inputs(const Arguments& args, int i, float d_score, functions::PendingSum* sums) const {
    Function::learn(args, given[i], at.b(), at.h(i), at.q(i), at.k(i), d_score, sums);
  }

 private:
  Indices<Where> at;
  mutable float given[Where::Scores::COUNT];  // these take registers only if an input's gradient depends on them
};
