// Online softmax without a running maximum.
//
// Each row has a reference score in place of the maximum, and its weights are 2^(REFERENCE_LOG2 + (x - reference) *
// factor). The reference starts as the first block's maximum. It moves, and O is rescaled, only when a weight would be
// over 2^HEADROOM_LOG2 times the reference's. That is rare, so a block can be exponentiated "blind", without finding
// its maximum. Each thread's sum over the block is needed anyway; if one exceeds PEAK, the warp must "look" (find the
// maximum) after all.
// After a move or a failed try the warp is "wary": it looks first for the next WARY_BLOCKS blocks, which bounds the
// cost of rising scores. REFERENCE_LOG2 and HEADROOM_LOG2 follow from the dtype's range, and PRECISION_BITS is the
// width of its significand (specs/dtypes.lua).
//
// Looking first or afterwards gives the same bits, so a row's result never depends on the rows or tiles around it. With
// HEADROOM_LOG2 = 0 this is the classic online softmax.
#pragma once

#include "softmax_rows.cuh"

template <class Scores>
class Softmax {
 public:
  static constexpr int ROWS = Scores::ROWS;
  using Result = RowResults<ROWS>;

  DEVICE void set_unit(float score_unit) { unit = score_unit, factor = fminf(unit * LOG2_E, LARGEST); }

  // A tile starts with either `begin` or `first_block`. The latter has no O to clear or rescale, so it is quicker, but
  // it adds code.
  template <class Outputs>
  DEVICE void begin(Outputs& outputs) {
    UNROLL
    for (int r = 0; r < ROWS; r++) reference[r] = -LARGEST, sum[r] = excess[r] = 0.f;
    UNROLL
    for (float& output : outputs.value) output = 0.f;
    is_far = true, wary_blocks = 1;
  }

  template <class Weights>
  DEVICE void first_block(Scores& scores, Weights& weights) {
    find_own_maxima(scores, reference);
    UNROLL
    for (int r = 0; r < ROWS; r++) reference[r] = Scores::max_across_row(reference[r]), excess[r] = 0.f;
    subtract_far_references(scores);
    set_shifts();
    weigh(scores, weights, sum);
  }

  // Turns a block's scores into weights, always looking first. This suits a kernel that is short of registers, because
  // each score is dead once it is exponentiated.
  template <class Weights, class Outputs>
  DEVICE void next_block(Scores& scores, Weights& weights, Outputs& outputs) {
    float maximum[ROWS], part[ROWS];
    find_own_maxima(scores, maximum);
    wary_blocks = max(wary_blocks - 1, 0);
    if (must_move(maximum) || is_far) move_references(maximum), rescale(outputs), subtract_far_references(scores);
    if constexpr (ALLOWS_PEAKS) add_excess<Element>(maximum);
    set_shifts();  // recomputed, so that the shifts need no registers from block to block
    weigh(scores, weights, part);
    add(part);
  }

  // Unless the warp is wary, a kernel that uses next_block may call try_blind first. If that returns false, the weights
  // are void, and the block's scores must go to next_block.
  DEVICE bool is_wary() const { return wary_blocks > 0; }

  template <class Weights>
  DEVICE bool try_blind(const Scores& scores, Weights& weights) {
    float part[ROWS];
    UNROLL
    for (int r = 0; r < ROWS; r++) shift[r] = fmaf(-reference[r], factor, REFERENCE_LOG2);
    weigh(scores, weights, part);
    if (any_row_exceeds(part, PEAK)) {
      wary_blocks = WARY_BLOCKS;
      return false;
    }
    add(part);
    return true;
  }

  // Turns a block's scores into weights, blind if it can. This suits a kernel that is short of issue slots and has
  // asynchronous GEMMs. `await` must wait for the previous P V, which still reads `weights`; a look before it overlaps
  // that GEMM, and so costs little. await(true) is called once, and await(false) again if the block is redone.
  // Rescaling O is left to `catch_up`.
  template <class Weights, class Await>
  DEVICE void next_block_blind(Scores& scores, Weights& weights, Await await) {
    float part[ROWS] = {};
    bool looks = HEADROOM_LOG2 == 0 || wary_blocks > 0;
    NO_UNROLL
    for (bool first_try = true;; first_try = false, looks = true) {
      if (__builtin_expect(looks, 0)) {
        look(scores);
        if (!first_try && !outputs_lag) break;  // no reference moved, so the blind weights stand
      }
      await(first_try);
      weigh(scores, weights, part);
      if (looks || __builtin_expect(!any_row_exceeds(part, PEAK), 1)) break;
    }
    add(part);
  }

  // Rescales O if the references have moved. Call it between next_block_blind and the P V of that block's weights.
  template <class Outputs>
  DEVICE void catch_up(Outputs& outputs) {
    if (__builtin_expect(outputs_lag, 0)) rescale(outputs);
    outputs_lag = false;
  }

  DEVICE Result finish() const {
    Result result;
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const float total = Scores::sum_across_row(sum[r]);
      result.set(r, reference[r], unit, total * (1.f / UNIT_WEIGHT));
      result.gain[r] = fast_reciprocal(ALLOWS_PEAKS ? Scores::sum_across_row(sum[r] + excess[r]) : total);
    }
    return result;
  }

 private:
  static constexpr float LARGEST = 0x1.fffffep127f;
  static constexpr float UNIT_WEIGHT = 1.f / (u64{1} << -REFERENCE_LOG2);  // the reference's own weight
  static constexpr float FAR_EXPONENT = 1 << (22 - PRECISION_BITS);
  static constexpr int WARY_BLOCKS = 32;

  // A "peak" is a weight so large that the reference's own weight is lost to 16-bit rounding beside it.
  static constexpr bool ALLOWS_PEAKS = HEADROOM_LOG2 > PRECISION_BITS;
  static constexpr float PEAK = UNIT_WEIGHT * (1 << PRECISION_BITS);
  // A look's thresholds lie half a power of 2 above the blind test's. So a block that would pass blind is also left
  // alone by a look, and both ways give the same bits.
  static constexpr float PEAK_LOG2 = PRECISION_BITS + 0.5f;
  static constexpr float MOVE_LOG2 = HEADROOM_LOG2 > 0 ? HEADROOM_LOG2 + 0.5f : 0.f;

  float unit, factor;  // a score is x * unit, and factor is unit * log2(e)
  float reference[ROWS];
  float shift[ROWS];         // the exponent is x * factor + shift
  float sum[ROWS];           // the sum of this thread's weights, before rounding
  float excess[ROWS];        // what rounding to 16 bits added to this thread's peaks
  float gain[ROWS];          // the factor for O that the latest move of the references calls for
  bool outputs_lag = false;  // whether O has yet to be multiplied by `gain`
  int wary_blocks = 0;       // how many more blocks must look first
  bool is_far = false;       // whether some row's reference is far from 0; see lies_far

  DEVICE static bool any_row_exceeds(const float (&values)[ROWS], float bound) {
    float most = values[0];
    UNROLL
    for (int r = 1; r < ROWS; r++) most = fmaxf(most, values[r]);  // fmaxf ignores NaN, which would hide a peak
    return any_lane(most > bound);
  }

  // Finds this thread's maxima, which need be exact only above the references. "Own" means not yet reduced across
  // lanes.
  DEVICE void find_own_rises(const Scores& scores, float (&maximum)[ROWS]) const {
    static_assert(ROWS == 2);
    if (any_lane(fminf(reference[0], reference[1]) < 0.f)) return find_own_maxima(scores, maximum);
    find_own_positive_maxima(scores, maximum);
  }

  // Whether a reference of this warp must move. The move is left to the caller's own branch, because otherwise sm_80
  // spills a flag.
  DEVICE bool must_move(const float (&own_maximum)[ROWS]) const {
    float rise[ROWS];
    UNROLL
    for (int r = 0; r < ROWS; r++) rise[r] = (own_maximum[r] - reference[r]) * factor;
    return any_row_exceeds(rise, MOVE_LOG2);
  }

  // Finds the block's maxima, moves the references if need be, and accounts for peaks. Steadily rising scores come here
  // in every block, so a move that leaves no peak and no far reference returns early.
  DEVICE void look(Scores& scores) {
    float maximum[ROWS];
    find_own_rises(scores, maximum);
    const bool moves = must_move(maximum);
    wary_blocks = moves ? WARY_BLOCKS : max(wary_blocks - 1, 0);
    if (moves || is_far) {
      move_references(maximum);
      bool is_rare = false;
      UNROLL
      for (int r = 0; r < ROWS; r++) {
        is_rare |= lies_far(r) || (ALLOWS_PEAKS && is_peak(maximum[r], r));
        shift[r] = fmaf(-reference[r], factor, REFERENCE_LOG2);
      }
      outputs_lag = true, is_far = false;
      if (__builtin_expect(!any_lane(is_rare), 1)) return;
      subtract_far_references(scores);
    }
    if constexpr (ALLOWS_PEAKS) add_excess<Element>(maximum);
    set_shifts();
  }

  // Moves the references that are out of headroom and rescales their sums. Leaves the factor for O in `gain`.
  DEVICE void move_references(const float (&own_maximum)[ROWS]) {
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const float maximum = Scores::max_across_row(own_maximum[r]), rise = (maximum - reference[r]) * factor;
      gain[r] = rise > MOVE_LOG2 ? fast_exp2(-rise) : 1.f;
      reference[r] = rise > MOVE_LOG2 ? maximum : reference[r];
      sum[r] *= gain[r];
      excess[r] *= gain[r];
    }
  }

  template <class Outputs>
  DEVICE void rescale(Outputs& outputs) const {
    UNROLL
    for (int i = 0; i < Outputs::COUNT; i++) outputs.value[i] *= gain[Outputs::row_of(i)];
  }

  DEVICE bool is_peak(float score, int r) const { return (score - reference[r]) * factor > PEAK_LOG2; }

  // A peak may decide its row alone. It enters P V rounded to 16 bits, so the row's divisor must count it rounded too.
  template <class Dtype>
  DEVICE void add_excess(const float (&own_maximum)[ROWS]) {
    UNROLL
    for (int r = 0; r < ROWS; r++) {
      const float weight = fast_exp2(fmaf(own_maximum[r] - subtracted(r), factor, shift_of(r)));
      excess[r] += is_peak(own_maximum[r], r) ? Dtype::round(weight) - weight : 0.f;
    }
  }

  // When a reference is far from 0, the rounding error of its `shift` would show in the weights. Such a row subtracts
  // the reference from its scores instead, so the warp must look in every block.
  DEVICE float distance_of(int r) const { return fabsf(reference[r]) * factor; }
  DEVICE bool lies_far(int r) const { return distance_of(r) > FAR_EXPONENT; }
  DEVICE float subtracted(int r) const { return lies_far(r) ? reference[r] : 0.f; }
  DEVICE float shift_of(int r) const { return fmaf(subtracted(r) - reference[r], factor, REFERENCE_LOG2); }

  DEVICE void subtract_far_references(Scores& scores) {
    float distance[ROWS];
    UNROLL
    for (int r = 0; r < ROWS; r++) distance[r] = distance_of(r);
    is_far = any_row_exceeds(distance, FAR_EXPONENT);
    if (__builtin_expect(!is_far, 1)) return;
    wary_blocks = max(wary_blocks, 1);
    UNROLL
    for (int i = 0; i < Scores::COUNT; i++) scores.value[i] -= subtracted(Scores::row_of(i));
  }

  DEVICE void set_shifts() {
    UNROLL
    for (int r = 0; r < ROWS; r++) shift[r] = shift_of(r);
  }

  // Exponentiates the scores, at one FFMA and one MUFU each, and leaves this thread's row sums in `part`. The scores
  // stay intact, so that the block can be redone.
  template <class Weights>
  DEVICE void weigh(const Scores& scores, Weights& weights, float (&part)[ROWS]) const {
    UNROLL
    for (int r = 0; r < ROWS; r++) part[r] = -0.f;  // unlike +0, the compiler may drop it from a sum
    UNROLL
    for (int i = 0; i < Scores::COUNT; i += 2) {
      const int r = Scores::row_of(i);
      const float low = fast_exp2(fmaf(scores.value[i], factor, shift[r]));
      const float high = fast_exp2(fmaf(scores.value[i + 1], factor, shift[r]));
      weights.set_pair(i / 2, low, high);
      part[r] += low + high;
    }
  }

  DEVICE void add(const float (&part)[ROWS]) {
    UNROLL
    for (int r = 0; r < ROWS; r++) sum[r] += part[r];
  }
};
