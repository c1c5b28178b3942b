// The forward's epilogue: normalises finished rows, and gives their LSE (log-sum-exp) and their O, in 16 bits or FP32.
#pragma once

#include "../core/rows.cuh"
#include "../work/work.cuh"

// Stands in for features/sinks.cuh when attention has no sink.
struct NoSink {
  template <class AnyArguments>
  DEVICE static float score(const AnyArguments& /*args*/, i64 /*head*/) {
    return minus_infinity();
  }
  DEVICE static void join(float /*sink*/, float& /*lse*/, float& /*gain*/) {}
};

// Adjusts the softmax's result, which has each row's LSE and the gain that turns its accumulator into O, for V's
// descale, dropout and the sink. Here and below, `first_row` is the warp's first row in its sequence.
template <class Dropout, class Sink, class Outputs, class Result>
DEVICE void finish_rows(const Arguments& args, const Work& work, int first_row, Result& result) {
  UNROLL
  for (int r = 0; r < Outputs::ROWS; r++) {
    const int row = first_row + Outputs::row(r);
    result.gain[r] *= work.v_descale();
    restore_lse(args, work, row, result.lse[r]);
    if (Dropout::IS_ON) result.gain[r] *= Dropout::gain(args);
    Sink::join(Sink::score(args, work.head + packing_of(args).member(row)), result.lse[r], result.gain[r]);
  }
}

template <class Item>
DEVICE Item* row_at(const Arguments& args, const Work& work, const Strided<Item>& tensor, int row) {
  return packing_of(args).row_at(tensor, work.sequence.queries(args), work.head, row);
}

// QueryRows gives a loader the address of each of a tile's rows of Q.
struct QueryRows {
  const Arguments& args;
  const Work& work;
  const Strided<u16>& q;

  DEVICE const u16* row(int index) const { return row_at(args, work, q, index); }
};

template <class Outputs, class Result>
DEVICE void store_lse(const Arguments& args, const Work& work, int first_row, const Result& result) {
  if (!args.lse.data) return;
  const auto store = [&](int r, float value) {
    if (float* const lse = row_at(args, work, args.lse, first_row + Outputs::row(r))) *lse = value;
  };
  if constexpr (Outputs::IS_IN_QUADS) {  // each lane of a quad stores one of its rows, and so finds only one address
    // Without opaque(), the compiler keeps this index in a register through the main loop.
    const int own = static_cast<int>(opaque(lane_index()) % 4);
    float value = result.lse[0];
    UNROLL
    for (int r = 1; r < Outputs::ROWS; r++) value = own == r ? result.lse[r] : value;
    if (own < Outputs::ROWS) store(own, value);
  } else if (Outputs::first_column() == 0) {
    UNROLL
    for (int r = 0; r < Outputs::ROWS; r++) store(r, result.lse[r]);
  }
}

// Scales and packs two values of O. O is a weighted mean, and a mean of finite values is finite, so a value that
// rounding lifts past the dtype's range is clamped. Adding x * 0 turns an infinite accumulator into NaN, so that the
// clamp does not hide it.
template <class Element>
DEVICE u32 pack_means(float low, float high, float gain) {
  return Element::pack_finite(fmaf(low, gain, low * 0.f), fmaf(high, gain, high * 0.f));
}

// Returns values 2i and 2i + 1 of O, packed. A row that saw no key is forced to 0: its weights are 0, but they may have
// multiplied a NaN in a row of V that another query sees.
template <class Element, class Outputs, class Result>
DEVICE u32 output_pair(const Outputs& outputs, const Result& result, int i) {
  const int r = Outputs::row_of(2 * i);
  const u32 pair = pack_means<Element>(outputs.value[2 * i], outputs.value[2 * i + 1], result.gain[r]);
  return pair & (result.empty[r] ? 0u : ~0u);
}

// Whether all of a warp's rows are ordinary: finite, and not empty. Then ordinary_pair can replace output_pair, in half
// the instructions. One FMA tests two accumulators; if it overflows, the warp merely takes the slower path.
template <class Outputs, class Result>
DEVICE bool are_ordinary(const Outputs& outputs, const Result& result) {
  float probes[4] = {};
  UNROLL
  for (int i = 0; i < Outputs::COUNT / 2; i++) {
    probes[i % 4] = fmaf(outputs.value[2 * i], outputs.value[2 * i + 1], probes[i % 4]);
  }
  bool is_odd = ((probes[0] + probes[1]) + (probes[2] + probes[3])) * 0.f != 0.f;
  UNROLL
  for (int r = 0; r < Outputs::ROWS; r++) is_odd |= result.empty[r];
  return !any_lane(is_odd);
}

template <class Element, class Outputs, class Result>
DEVICE u32 ordinary_pair(const Outputs& outputs, const Result& result, int i) {
  const float gain = result.gain[Outputs::row_of(2 * i)];
  return Element::pack_finite(outputs.value[2 * i] * gain, outputs.value[2 * i + 1] * gain);
}

// Stores O in FP32 straight from the registers, since four lanes already fill a 32-byte sector. row_at(r) is where the
// thread's row r goes, or null.
template <int CHANNELS = V_HEAD_DIM, class Outputs, class Result, class RowAt>
DEVICE void store_means(const Outputs& outputs, const Result& result, RowAt row_at) {
  each_pair<Outputs, CHANNELS>(row_at, [&](int i, float* at) {
    const int r = Outputs::row_of(i);
    const auto mean = [&](float sum) { return result.empty[r] ? 0.f : sum * result.gain[r]; };
    store_global(at, mean(outputs.value[i]), mean(outputs.value[i + 1]));
  });
}

// Stores a warp's rows of O straight from the registers, in CHANNELS from `first_channel` on.
template <int CHANNELS, class AnyArguments, class Outputs, class Result>
DEVICE void store_slice(const AnyArguments& args, const Work& work, int first_row, const Outputs& outputs,
                        const Result& result, int first_channel) {
  const auto o = args.o.from_channel(first_channel);
  const auto address = [&](int r) { return row_at(args, work, o, first_row + Outputs::row(r)); };
  if constexpr (sizeof(*o.data) == sizeof(float)) {
    store_means<CHANNELS>(outputs, result, address);
  } else {
    store_pairs<Outputs, CHANNELS>(address, [&](int i) { return output_pair<Element>(outputs, result, i / 2); });
  }
}

DEVICE void store_pair(float* to, float low, float high, float gain) { store_global(to, low * gain, high * gain); }
DEVICE void store_pair(u16* to, float low, float high, float gain) {
  store_global(to, pack_means<Element>(low, high, gain));
}

// Stores some channels of a row from their joined State (core/state.cuh), and with channel 0 the row's LSE.
template <class Sink, class AnyArguments, class AnyState>
DEVICE void store_state(const AnyArguments& args, const Span& queries, int first_head, int row, int channel,
                        const AnyState& state, float unit, float gain) {
  const Packing packing = packing_of(args);
  const int token = queries.start + packing.query(row), head = first_head + packing.member(row);
  float lse = state.lse(unit);
  Sink::join(Sink::score(args, head), lse, gain);
  UNROLL
  for (int c = 0; c < AnyState::COUNT; c += 2) {
    store_pair(args.o.row(queries.batch, token, head) + channel + c, state.mean[c], state.mean[c + 1], gain);
  }
  if (args.lse.data && channel == 0) *args.lse.row(queries.batch, token, head) = lse;
}
