// The operators of users' functions (runtime/graph.h), on exact values. Integers have 32 bits and wrap around, division
// rounds down as in Lua and Python, and a divisor of 0 gives 0. So no operator can trap, whichever rows it is given.
#pragma once

#include "../../core/span.cuh"
#include "../../ptx/math.cuh"

namespace functions {

constexpr int MOST_INT = 0x7fffffff, LEAST_INT = -MOST_INT - 1;

DEVICE int add(int a, int b) { return static_cast<int>(static_cast<u32>(a) + static_cast<u32>(b)); }
DEVICE int sub(int a, int b) { return static_cast<int>(static_cast<u32>(a) - static_cast<u32>(b)); }
DEVICE int mul(int a, int b) { return static_cast<int>(static_cast<u32>(a) * static_cast<u32>(b)); }
DEVICE int least(int a, int b) { return min(a, b); }
DEVICE int most(int a, int b) { return max(a, b); }
DEVICE int magnitude(int a) { return a < 0 ? sub(0, a) : a; }
DEVICE int shift_left(int a, int b) {
  return static_cast<u32>(b) < 32 ? static_cast<int>(static_cast<u32>(a) << b) : 0;
}
DEVICE int shift_right(int a, int b) { return a >> min(static_cast<u32>(b), 31u); }

// The divisor's sign moves to the dividend. With a < 0 < b, the quotient rounded down is then ~(~a / b), and XOR with
// the sign applies those complements. A branch here would be copied for every score, which can take minutes to compile.
DEVICE int floor_div(int a, int b) {
  const u32 dividend = b < 0 ? sub(0, a) : a, divisor = max(static_cast<u32>(magnitude(b)), 1u);
  const u32 sign = (b < 0 ? a > 0 : a < 0) ? ~0u : 0u;
  return static_cast<int>(((dividend ^ sign) / divisor ^ sign) & (b == 0 ? 0u : ~0u));
}
DEVICE int mod(int a, int b) { return sub(b == 0 ? 0 : a, mul(floor_div(a, b), b)); }

DEVICE bool is_less(int a, int b) { return a < b; }
DEVICE bool is_at_most(int a, int b) { return a <= b; }
DEVICE bool is_equal(int a, int b) { return a == b; }

// As in PyTorch, a NaN is both the least and the most.
DEVICE float least(float a, float b) { return a < b || a != a ? a : b; }
DEVICE float most(float a, float b) { return a > b || a != a ? a : b; }

DEVICE int saturated(i64 a) { return static_cast<int>(max(min(a, i64{MOST_INT}), i64{LEAST_INT})); }
DEVICE int truncated(float a) { return a != a ? 0 : saturated(static_cast<i64>(fminf(fmaxf(a, -0x1p31f), 0x1p31f))); }

// tanh.approx is too coarse for a soft cap, so this uses the exponential. Its error of 2^-23 would swamp a small
// argument, which is therefore returned as it is.
DEVICE float fast_tanh(float a) {
  return fabsf(a) < 1.f / 128 ? a : 1.f - fast_reciprocal(fmaf(fast_exp2(a * (2 * LOG2_E)), 0.5f, 0.5f));
}

// One step of the chain rule, for a factor that may be infinite where the derivative is 0.
DEVICE float chained(float factor, float derivative) { return derivative == 0.f ? 0.f : factor * derivative; }

// A negative index counts from the end, and one that is still out of range takes the nearest element.
DEVICE int index_within(int index, int size) { return clamp(index < 0 ? index + size : index, 0, size - 1); }

// Adds up terms for as long as they belong to one element, and so saves most of the atomic additions.
class PendingSum {
 public:
  DEVICE void add(float* element, float term) {
    if (element != pending) flush(), pending = element, sum = 0.f;
    sum += term;
  }

  DEVICE void flush() const {
    if (sum != 0.f) add_atomically(pending, sum);
  }

 private:
  float* pending = nullptr;
  float sum = 0.f;
};

}  // namespace functions
