// The backward's elementwise step. From a block's S = Q K' and dP = dO V', with either queries or keys as rows, it
// computes the weights P and dS = P (dP - delta). dS is with respect to the scaled score; the scale is applied when dQ
// and dK are stored.
#pragma once

#include "../core/score.cuh"
#include "../ptx/memory.cuh"

// An LSE beyond this is "far": a single fused multiply-add could lose the difference between it and a score.
constexpr float FAR_LSE = 1024.f;

// A query's statistics: its LSE from the forward, and its delta from prepare.cuh.
struct Statistic {
  float lse, delta;

  DEVICE float shift() const { return lse * -LOG2_E; }
};

// One head's statistics in global memory. Reading is branch-free, so that several loads can be in flight.
struct StatisticSource {
  const float *lse, *delta;
  u32 count;

  DEVICE StatisticSource(const Arguments& args, const Span& queries, int head)
      : lse(args.lse.first_row(queries, head)), delta(args.delta.first_row(queries, head)), count(queries.count) {}

  DEVICE Statistic at(const Arguments& args, u32 query) const {
    return {load_global_if(lse + query * args.lse.token_stride, query < count),
            load_global_if(delta + query, query < count)};
  }
};

// The statistics of a block of queries, in shared memory. families/wgmma/folded.cuh and held.cuh have the same
// interface.
template <int COUNT>
struct alignas(16) Statistics {
  float lse[COUNT], shifts[COUNT], deltas[COUNT];

  DEVICE void set(const Arguments& /*args*/, int i, const Statistic& of) {
    lse[i] = of.lse, shifts[i] = of.shift(), deltas[i] = of.delta;
  }

  // `first` is the lane's first column, and `offset` counts from it.
  DEVICE float shift(int first, int offset) const { return shifts[first + offset]; }
  DEVICE float delta(int first, int offset) const { return deltas[first + offset]; }
  DEVICE static bool is_far(float lse) { return !(fabsf(lse) <= FAR_LSE); }  // also true of NaN
};

// A ScoreGradient passes dS on to a bias (features/bias_gradient.cuh), or to the tensors that a score function reads
// (features/functions/input_gradient.cuh). This one stands in where there is neither.
struct NoScoreGradient {
  static constexpr bool IS_ON = false;
};

// The statistics of a warp's own rows, in a sweep of queries.
template <class Sweep, class Scores>
struct OwnStatistics {
  Statistic of_row[Scores::ROWS];

  DEVICE OwnStatistics(const Arguments& args, const Work& work, int first_row) {
    if constexpr (!Sweep::OF_KEYS) {
      const StatisticSource source(args, work.sequence.queries(args), work.head);
      UNROLL
      for (int r = 0; r < Scores::ROWS; r++) of_row[r] = source.at(args, first_row + Scores::row(r));
    }
  }
};

// Computes one block's P and dS: call survey, sift, weigh and differentiate, in that order. Only a sweep of keys reads
// the statistics in `Columns`.
template <class Sweep, class Scores, class Columns, class ScoreGradient>
class GradientOf {
 public:
  using Where = Place<Scores, Sweep::OF_KEYS>;
  using Rows = OwnStatistics<Sweep, Scores>;

  DEVICE GradientOf(const Arguments& args, const Work& work, const Where& place, const Rows& rows,
                    const Columns& columns)
      : args(args),
        work(work),
        place(place),
        rows(rows),
        columns(columns),
        score(args, work, place),
        sieve(args, work, place) {}

  // Decides whether the block can take the fast path (`is_easy`). This needs neither S nor dP, so it can overlap their
  // GEMMs. With no score modifiers and a positive scale, a block that a mask cuts is still easy: its hidden products
  // become -inf.
  DEVICE void survey(bool is_full) {
    const bool hides_products = PLAIN_SCORES && args.scale > 0.f;
    is_cut = hides_products && !is_full, is_sifted = sieve.is_mixed();
    is_easy = (is_full || is_cut) && (!is_sifted || hides_products) && !needs_care();
  }

  // Applies the filters to S. Where a score modifier might revive a product of -inf, `weigh` applies them instead.
  DEVICE void sift(Scores& scores) const {
    if (PLAIN_SCORES && is_sifted) sieve.apply(scores);
  }

  // Turns S into P times the score's derivative, negated where dropout drops it, and packs P for dV. It calls `then`
  // inside each branch, since values that live past the merge of the branches cannot reuse the registers of S.
  template <class Weights, class Then>
  DEVICE void weigh(Scores& scores, Weights& weights, Then then) {
    if (__builtin_expect(is_cut, 0)) hide(scores, band_of<Sweep>(args, work).visible(place));
    if (__builtin_expect(is_easy, 1)) {
      weigh_as<false>(scores, weights), then();
    } else {
      weigh_as<true>(scores, weights), then();
    }
  }

  // Recovers `weighed` from the packed P where the two are the same, so that a kernel short of registers need not keep
  // it after `weigh`.
  template <class Weights>
  DEVICE static void unpack(const Weights& weights, Scores& weighed) {
    UNROLL
    for (int i = 0; i < (WEIGHED_IS_P ? Scores::COUNT : 0); i++)
      weighed.value[i] = Stored::unpack(weights.pair[i / 2], i % 2);
  }

  template <class Weights>
  DEVICE void differentiate(const Scores& weighed, const Scores& d_weights, Weights& d_scores) const {
    const auto d_score = [&](int i) {
      const float delta = Sweep::OF_KEYS ? columns.delta(Scores::first_column(), Scores::column_of(i))
                                         : rows.of_row[Scores::row_of(i)].delta;
      if (KEYS_MAY_BE_NAN && weighed.value[i] == 0.f) return 0.f;
      if (!Dropout::IS_ON) return weighed.value[i] * (d_weights.value[i] - delta);
      const float gain = bits_from_float(weighed.value[i]) >> 31 ? 0.f : Dropout::gain(args);
      return fabsf(weighed.value[i]) * fmaf(d_weights.value[i], gain, -delta);
    };
    if constexpr (LEARNS) ScoreGradient::learn(args, work, place, score, d_score);
    const auto chained = [&](int i) { return LEARNS ? d_score(i) * derivatives[i] : d_score(i); };
    UNROLL
    for (int i = 0; i < Scores::COUNT; i += 2) d_scores.set_pair(i / 2, chained(i), chained(i + 1));
  }

 private:
  // A ScoreGradient needs the gradient of the final score, which lacks the modifiers' derivative. So the sweep that
  // serves it keeps that derivative apart, in `derivatives`.
  static constexpr bool LEARNS = ScoreGradient::IS_ON && !Sweep::OF_KEYS;
  static constexpr bool WEIGHED_IS_P = Sweep::GIVES_V && !HAS_DERIVATIVES && !Dropout::IS_ON;
  // A bias or a score function can make every score of a row -inf, and so its LSE too.
  static constexpr bool HIDES_BY_SCORE = ScoreGradient::IS_ON || HAS_WILD_SCORES;
  // A sweep of keys loads its K and V as they are, including those that the forward does not read, which may hold NaN.
  static constexpr bool KEYS_MAY_BE_NAN = HAS_UNREAD_KEYS && Sweep::OF_KEYS;

  const Arguments& args;
  const Work& work;
  const Where place;
  const Rows& rows;
  const Columns& columns;
  const Score<Where> score;
  const Sieve<Sweep, Where> sieve;
  bool is_cut = false, is_sifted = false, is_easy = false;
  float derivatives[Scores::COUNT];  // the derivative of the score modifiers at each score

  DEVICE static int column_of(int i) { return Scores::first_column() + Scores::column_of(i); }

  // Whether the block needs the careful path: for a far LSE, or for a key past the end, whose weight could overflow and
  // then multiply that key's zeros in dQ.
  DEVICE bool needs_care() const {
    bool needs = Sweep::ADDS_Q && place.rows[Scores::ROWS - 1] >= band_of<Sweep>(args, work).rows;
    UNROLL
    for (int i = 0; i < (Sweep::OF_KEYS ? (Sweep::BLOCK + 31) / 32 : Scores::ROWS); i++) {
      const float lse = Sweep::OF_KEYS ? columns.lse[min(32 * i + lane_index(), Sweep::BLOCK - 1)] : rows.of_row[i].lse;
      needs |= Columns::is_far(lse);
    }
    return any_lane(needs);
  }

  template <bool CAREFUL, class Weights>
  DEVICE void weigh_as(Scores& scores, Weights& weights) {
    const auto visible = band_of<Sweep>(args, work).visible(place);
    const Dropout dropout(args, work, place.head(work, 0));
    const auto weigh_one = [&](int i) {
      const float lse = Sweep::OF_KEYS ? columns.lse[column_of(i)] : rows.of_row[Scores::row_of(i)].lse;
      const float shift = Sweep::OF_KEYS ? columns.shift(Scores::first_column(), Scores::column_of(i))
                                         : rows.of_row[Scores::row_of(i)].shift();
      float derivative = 1.f, exponent = fmaf(scores.value[i], args.scale * LOG2_E, shift);
      if (CAREFUL || !PLAIN_SCORES) exponent = (score.of(args, scores.value[i], i, derivative) - lse) * LOG2_E;
      const bool is_filtered = PLAIN_SCORES ? is_sifted && scores.value[i] == minus_infinity() : sieve.hides(i);
      const bool is_hidden =
          CAREFUL && (visible.hides(i) || is_filtered || (HIDES_BY_SCORE && lse == minus_infinity()));
      if (CAREFUL) exponent = is_hidden ? minus_infinity() : exponent > 0.f ? 0.f : exponent;
      if ((KEYS_MAY_BE_NAN || HAS_WILD_SCORES) && is_hidden) derivative = 1.f;
      const float weight = fast_exp2(exponent), weighed = LEARNS ? weight : weight * derivative;
      const bool kept = dropout.keeps(args, place.query(i), place.key(i));
      derivatives[i] = derivative;
      scores.value[i] = kept ? weighed : -weighed;
      return kept ? weight : 0.f;
    };
    UNROLL
    for (int i = 0; i < Scores::COUNT; i += 2) {
      const float low = weigh_one(i), high = weigh_one(i + 1);
      if (Sweep::GIVES_V) weights.set_pair(i / 2, low, high);
    }
  }
};
