// The operators of users' functions, on intervals. Evaluated on a tile's ranges of queries and keys, a mask gives
// [1, 1] if it shows every score, [0, 0] if it hides every score, and [0, 1] if it may do either. Bounds may be wider
// than the truth, which only costs time.
#pragma once

#include "operators.cuh"

namespace functions {

struct alignas(8) Bounds {
  int low, high;

  DEVICE Bounds(int low, int high) : low(low), high(high) {}
  DEVICE Bounds(int point) : low(point), high(point) {}

  DEVICE bool is_point() const { return low == high; }
};

DEVICE Bounds any_int() { return {LEAST_INT, MOST_INT}; }
DEVICE Bounds any_bool() { return {0, 1}; }

// A result that wraps around may be anything.
DEVICE Bounds unless_wrapped(i64 low, i64 high) {
  return low < LEAST_INT || high > MOST_INT ? any_int() : Bounds(static_cast<int>(low), static_cast<int>(high));
}

DEVICE Bounds add(Bounds a, Bounds b) { return unless_wrapped(i64{a.low} + b.low, i64{a.high} + b.high); }
DEVICE Bounds sub(Bounds a, Bounds b) { return unless_wrapped(i64{a.low} - b.high, i64{a.high} - b.low); }
DEVICE Bounds least(Bounds a, Bounds b) { return {min(a.low, b.low), min(a.high, b.high)}; }
DEVICE Bounds most(Bounds a, Bounds b) { return {max(a.low, b.low), max(a.high, b.high)}; }

DEVICE Bounds mul(Bounds a, Bounds b) {
  const i64 w = i64{a.low} * b.low, x = i64{a.low} * b.high, y = i64{a.high} * b.low, z = i64{a.high} * b.high;
  return unless_wrapped(min(min(w, x), min(y, z)), max(max(w, x), max(y, z)));
}

DEVICE Bounds magnitude(Bounds a) {
  return a.low == LEAST_INT ? any_int() : Bounds(max(max(a.low, -a.high), 0), max(-a.low, a.high));
}

DEVICE Bounds floor_div(Bounds a, Bounds b) {
  if (b.low <= 0) return any_int();
  return {floor_div(a.low, a.low < 0 ? b.low : b.high), floor_div(a.high, a.high < 0 ? b.high : b.low)};
}

DEVICE Bounds mod(Bounds a, Bounds b) {
  if (b.low <= 0) return any_int();
  const bool is_one_lap = b.is_point() && floor_div(a.low, b.low) == floor_div(a.high, b.low);
  return is_one_lap ? Bounds(mod(a.low, b.low), mod(a.high, b.low)) : Bounds(0, b.high - 1);
}

DEVICE Bounds shift_right(Bounds a, Bounds b) {
  return b.is_point() ? Bounds(shift_right(a.low, b.low), shift_right(a.high, b.low)) : any_int();
}

DEVICE Bounds is_less(Bounds a, Bounds b) { return {a.high < b.low, a.low < b.high}; }
DEVICE Bounds is_at_most(Bounds a, Bounds b) { return {a.high <= b.low, a.low <= b.high}; }
DEVICE Bounds is_equal(Bounds a, Bounds b) { return least(is_at_most(a, b), is_at_most(b, a)); }
DEVICE Bounds negated(Bounds a) { return {1 - a.high, 1 - a.low}; }

DEVICE Bounds joined(Bounds a, Bounds b) { return {min(a.low, b.low), max(a.high, b.high)}; }
DEVICE Bounds either(Bounds condition, Bounds a, Bounds b) {
  return condition.low ? a : !condition.high ? b : joined(a, b);
}

}  // namespace functions
