// Packs query heads into a tile's rows, so that the heads of a GQA group share each read of K and V. With four heads,
// rows 0 to 3 are query 0 of each head, rows 4 to 7 are query 1, and so on.
#pragma once

#include "../core/span.cuh"

// With one head, as in every kernel without PACKS_HEADS, a row is a query. A negative row lies before its sequence.
struct Packing {
  u32 heads;
  int reciprocal;  // 2^30 / heads, rounded up. It is exact for a power of 2, and else while rows times heads are below
                   // 2^30.

  DEVICE int rows(int queries) const { return queries * static_cast<int>(heads); }
  DEVICE int query(int row) const {
    if (IS_DECODE) return static_cast<int>(row / heads);  // which has no limit, and is seldom needed
    return PACKS_HEADS ? static_cast<int>(i64{row} * reciprocal >> 30) : row;
  }

  // Returns the row's head, counted from the tile's first.
  DEVICE int member(int row) const { return PACKS_HEADS ? max(row, 0) - rows(query(max(row, 0))) : 0; }

  // Returns a Place whose rows are queries, given one whose rows are the tile's.
  template <class AnyPlace>
  DEVICE AnyPlace unpack(AnyPlace place) const {
    UNROLL
    for (int r = 0; r < AnyPlace::Scores::ROWS; r++) {
      place.members[r] = member(place.rows[r]), place.rows[r] = query(place.rows[r]);
    }
    return place;
  }

  // Returns the address of a row in a tensor that is shaped like Q, or null if the sequence has no such row.
  template <class Item>
  DEVICE Item* row_at(const Strided<Item>& tensor, const Span& queries, int first_head, int row) const {
    // Each row is one head further on, and each query goes back by its heads. That takes fewer instructions than
    // finding the row's own head.
    const i64 row_stride = PACKS_HEADS ? tensor.head_stride : 0,
              query_stride = tensor.token_stride - heads * row_stride;
    const i64 offset = static_cast<u32>(row) * row_stride + static_cast<u32>(query(row)) * query_stride;
    return queries.has(query(row)) ? tensor.first_row(queries, first_head) + offset : nullptr;
  }
};
