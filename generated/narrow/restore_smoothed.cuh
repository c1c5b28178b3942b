// This Restore corrects Q K' for a smoothed Q, which lacks its segment's mean. It adds that mean's dot product with
// each key, which the quantiser has computed. The quantiser has also computed each query's whole dot product with key
// 0, which replaces the MMA's: in a language model that key takes most of the weight, so its score must be exact.
#pragma once

#include "../ptx/memory.cuh"
#include "../work/work.cuh"
#include "scales.cuh"

template <class Where>
class RestoreSmoothed {
  using Scores = typename Where::Scores;

 public:
  DEVICE RestoreSmoothed(const Arguments& args, const Work& work, const Where& place)
      : has_first_key(place.key(0) == 0) {
    const Span queries = work.sequence.queries(args), keys = work.sequence.keys(args);
    const int segment = min(max(place.rows[0], 0) / segment_length(queries.count), SEGMENTS - 1u);
    const float* const products = args.mean_products.first_row(keys, work.head * SEGMENTS + segment);
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) {
      if (Scores::row_of(i) > 0) continue;
      mean_product[Scores::column_of(i)] = load_global_if(products + place.key(i), keys.has(place.key(i)));
    }
    UNROLL
    for (int r = 0; r < Scores::ROWS; r++) {
      const float* const product = args.first_products.first_row(queries, work.head) + place.rows[r];
      first_product[r] = load_global_if(product, has_first_key && queries.has(place.rows[r]));
    }
  }

  DEVICE void apply(Scores& scores) const {
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) {
      const bool is_first = Scores::column_of(i) == 0 && has_first_key;
      scores.value[i] =
          is_first ? first_product[Scores::row_of(i)] : scores.value[i] + mean_product[Scores::column_of(i)];
    }
  }

 private:
  bool has_first_key;
  float mean_product[Scores::WIDTH], first_product[Scores::ROWS];  // only this thread's columns take registers
};
