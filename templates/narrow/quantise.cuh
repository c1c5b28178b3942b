// This is the last launch of quantising. It writes narrow Q, K and V to the workspace, in the layouts that a caller
// could have given.
//
// Centring subtracts K's mean from every key. That shifts all of a row's scores alike, so only the LSE needs
// correcting. It also subtracts a centre from each channel of V, which centring.cuh adds to O. Smoothing subtracts each
// segment's mean from Q, and restore_smoothed.cuh adds back what the scores lose. For INT4, Q and K are then rotated
// alike. Keys that no query sees become zeros in both K and V, whatever they held.
//
// A warp takes a "stretch", 64 consecutive tokens of one head.
#pragma once

#include "measure.cuh"

constexpr int STRETCH = 64, TEAMS_IN_WARP = 32 / TEAM;

// An Eight is a lane's eight channels of a row.
struct Eight {
  float value[8];

  template <class Make>
  DEVICE static Eight of(Make make) {
    Eight made;
    UNROLL
    for (int c = 0; c < 8; c++) made.value[c] = make(c);
    return made;
  }
};

// InputStretch reads a stretch, and knows which of its tokens count. A whole warp constructs it. The rows' loads do not
// wait for that knowledge, so a row that does not count may hold anything.
struct InputStretch : InputHead {
  u64 counted = 0;

  DEVICE InputStretch(const QuantiseArguments& args, Role role, const UsedRows& rows, int head, int first_token)
      : InputHead(args, role, rows, head) {
    UNROLL
    for (int i = 0; FINDS_KEYS && i < STRETCH; i += 32) {
      counted |= u64{lanes_where(counts(args, role, rows, head, first_token + i + lane_index()))} << i;
    }
  }

  DEVICE bool shows(int token) const {
    return FINDS_KEYS ? has_channels && (counted >> static_cast<u32>(token) % STRETCH & 1) : has(token);
  }

  // Returns a channel of a row that was read, times `factor` and less `centre`, or 0 if the token does not count.
  DEVICE float centred(const Chunk& row, int token, int c, float factor, const Eight& centre) const {
    return shows(token) ? fmaf(value(row, c), factor, -centre.value[c]) : 0.f;
  }
};

template <int LANES>
DEVICE float sum_across(float x) {
  UNROLL
  for (int lanes = 1; lanes < LANES; lanes *= 2) x += shuffle_xor(x, lanes);
  return x;
}

DEVICE float row_product(const Eight& a, const Eight& b) {
  float sum = 0.f;
  UNROLL
  for (int c = 0; c < 8; c++) sum = fmaf(a.value[c], b.value[c], sum);
  return sum_across<TEAM>(sum);
}

// Multiplies each run of ROTATED channels of a team's row by a Hadamard matrix H. That spreads a large channel over the
// others, which would else all round to 0 in INT4. H H' is ROTATED times the identity, so Q K' keeps its value if Q is
// divided by ROTATED.
constexpr int ROTATED = HEAD_DIM & -HEAD_DIM;

DEVICE Eight rotated(Eight row) {
  UNROLL
  for (int step = 1; step < ROTATED; step *= 2) {
    const Eight before = row;
    row = Eight::of([&](int c) {
      const float other = step < 8 ? before.value[c ^ step % 8] : shuffle_xor(before.value[c], step / 8);
      return fmaf(before.value[c], (own_channel() | c) & step ? -1.f : 1.f, other);
    });
  }
  return row;
}

// Returns the largest magnitude among COUNT values in each of LANES lanes. If any value is NaN, so is the result, and
// the scale then carries the NaN.
template <int LANES, int COUNT>
DEVICE float peak_of(const float (&values)[COUNT]) {
  u32 peak = 0;
  UNROLL
  for (const float x : values) peak = max(peak, bits_from_float(x) & 0x7fffffff);
  UNROLL
  for (int lanes = 1; lanes < LANES; lanes *= 2) peak = max(peak, shuffle_bits_xor(peak, lanes));
  return float_from_bits(peak);
}

// Returns the byte of scale for a block that LANES lanes share. MXFP8 takes the least power of 2 that clips nothing.
// NVFP4's values are so unevenly spaced that a search pays: it tries scales from a little below the one that just clips
// nothing to 1.5 times it, and takes the one with the least squared error.
template <class Format, int LANES, int COUNT>
DEVICE u32 choose_scale(const float (&values)[COUNT]) {
  const float least_scale = peak_of<LANES>(values) * (1.f / Format::LARGEST);
  if constexpr (IS_SAME<Format, Mxfp8>) {
    return min(max((bits_from_float(least_scale) + 0x7fffff) >> 23, 1u), 0xffu);
  } else {
    const int nearest = E4m3::pack(least_scale, 0.f, 0.f, 0.f);
    u32 best = 0x7f;
    float least_error = Summary::LARGEST;
    NO_UNROLL
    for (int step = -2; step <= 6; step++) {
      const u32 byte = clamp(nearest + step, 1, 0x7e);
      const float scale = Format::scale(byte), inverse = fast_reciprocal(scale);
      float error = 0.f;
      UNROLL
      for (const float x : values) {
        const float miss = fmaf(Format::round_size(x * inverse), scale, -fabsf(x));
        error = fmaf(miss, miss, error);
      }
      error = sum_across<LANES>(error);
      if (error < least_error) best = byte, least_error = error;
    }
    return best;
  }
}

template <class Format>
DEVICE void store_codes(const Strided<u16>& codes, const InputHead& input, int token, int head, const Eight& scaled) {
  const float* const x = scaled.value;
  const u32 low = Format::pack(x[0], x[1], x[2], x[3]), high = Format::pack(x[4], x[5], x[6], x[7]);
  u16* const to =
      codes.first_row(input.rows.span, head) + token * codes.token_stride + own_channel() * Format::BITS / 16;
  if (!input.has(token)) return;
  Format::BITS == 8 ? store_global(reinterpret_cast<u64*>(to), u64{high} << 32 | low)
                    : store_global(to, high << 16 | low);
}

DEVICE float descale_of(const Strided<float>& descale, int sequence, int kv_head) {
  return descale.data ? *descale.row(sequence, 0, kv_head) : 1.f;
}

// RowQuantiser quantises a stretch of Q or K. A team takes the 16 tokens that would share a scale as integer keys.
template <class Format, Role ROLE>
class RowQuantiser {
 public:
  DEVICE RowQuantiser(const QuantiseArguments& args, const UsedRows& rows, int first, int head)
      : args(args),
        input(args, ROLE, rows, head, first),
        first(first),
        head(head),
        kv_head(ROLE == KEYS ? head : head / args.group) {
    const float q_descale = descale_of(args.q_descale, rows.sequence, kv_head);
    const float k_descale = descale_of(args.k_descale, rows.sequence, kv_head);
    const float* const means = key_means_of(args, rows.sequence, kv_head) + own_channel();
    key_mean = Eight::of([&](int c) { return input.has_channels ? means[c] : 0.f; });
    centre = ROLE == KEYS      ? key_mean
             : SMOOTHS_QUERIES ? query_mean(head, first / segment_length(rows.span.count))
                               : Eight{};
    inverse_descale = 1.f / (ROLE == KEYS ? k_descale : q_descale), product_unit = 1.f / (q_descale * k_descale);
  }

  DEVICE void run() {
    NO_UNROLL
    for (int group = lane_index() / TEAM; group < 4; group += TEAMS_IN_WARP) {
      const auto token = [&](int i) { return first + i / 2 * 8 + 2 * group + i % 2; };
      float peaks[16];
      UNROLL
      for (int i = 0; i < 16; i++) {
        if (input.has(token(i))) prefetch(input.first + token(i) * input.token_stride);
        if (SHARES_SCALES) peaks[i] = peak_of<1>(prepared(input.read(token(i)), token(i)).value);
      }
      const float group_peak = SHARES_SCALES ? peak_of<TEAM>(peaks) : 0.f;
      NO_UNROLL
      for (int i = 0; i < 16; i++) {
        const Chunk chunk = input.read(token(i));
        store_products(chunk, token(i));
        store_row(prepared(chunk, token(i)), token(i), group_peak);
      }
    }
  }

 private:
  static constexpr bool SHARES_SCALES = IS_INTEGER<Format> && ROLE == KEYS;

  const QuantiseArguments& args;
  const InputStretch input;
  const int first, head, kv_head;
  Eight key_mean, centre;
  float inverse_descale, product_unit;

  DEVICE Eight less(const Chunk& chunk, int token, const Eight& mean) const {
    return Eight::of([&](int c) { return input.centred(chunk, token, c, 1.f, mean); });
  }

  // Returns a row as it is to be quantised. Smoothing computes key 0's scores exactly, so that key, which is often
  // unlike the others, need not widen the scale that it shares.
  DEVICE Eight prepared(const Chunk& chunk, int token) const {
    const Eight row = less(chunk, token, centre);
    if constexpr (IS_SAME<Format, Int4>) {
      const float factor = ROLE == QUERIES ? 1.f / ROTATED : token == 0 ? 0.f : 1.f;
      return rotated(Eight::of([&](int c) { return row.value[c] * factor; }));
    } else {
      return Eight::of([&](int c) { return IS_INTEGER<Format> ? row.value[c] : row.value[c] * inverse_descale; });
    }
  }

  DEVICE Eight query_mean(int query_head, int segment) const {
    const Summary* const summaries =
        summaries_of(args, input.rows.sequence, QUERIES, query_head, segment) + own_channel();
    return Eight::of([&](int c) { return input.has_channels ? summaries[c].mean : 0.f; });
  }

  DEVICE void store_number(const Strided<float>& tensor, int token, int plane, float number) const {
    if (input.has(token) && own_channel() == 0) tensor.first_row(input.rows.span, plane)[token] = number;
  }

  // Stores the dot products that the attention kernel must add back, to undo centring and smoothing.
  DEVICE void store_products(const Chunk& chunk, int token) const {
    const Eight row = less(chunk, token, ROLE == KEYS ? key_mean : Eight{});
    if (ROLE == QUERIES && CENTRES_KEYS)
      store_number(args.lse_offsets, token, head, args.scale * row_product(row, key_mean));
    if (ROLE == QUERIES && SMOOTHS_QUERIES) {
      const InputHead keys(args, KEYS, UsedRows(args, input.rows.sequence, true), kv_head);
      const Chunk key = keys.read(0);
      const Eight first_key = Eight::of([&](int c) { return keys.value(key, c) - key_mean.value[c]; });
      store_number(args.first_products, token, head, product_unit * row_product(row, first_key));
    }
    NO_UNROLL
    for (u32 i = 0; ROLE == KEYS && SMOOTHS_QUERIES && i < args.group * SEGMENTS; i++) {
      const float product = row_product(row, query_mean(head * args.group, i));
      store_number(args.mean_products, token, head * args.group * SEGMENTS + i, product_unit * product);
    }
  }

  DEVICE void store_row(const Eight& row, int token, float group_peak) const {
    const Strided<u8>& scales = ROLE == KEYS ? args.k_scales : args.q_scales;
    const Span& span = input.rows.span;
    float inverse = 1.f;
    if constexpr (IS_INTEGER<Format>) {
      const float scale = (SHARES_SCALES ? group_peak : peak_of<TEAM>(row.value)) * (1.f / Format::LARGEST);
      const int at = SHARES_SCALES ? group_of_key(span, input.rows.sequence, token) : span.start + token;
      if ((SHARES_SCALES || input.has(token)) && own_channel() == 0)
        *reinterpret_cast<float*>(scales.row(span.batch, at, head)) = scale;
      inverse = fast_reciprocal(fmaxf(scale, 0x1p-126f));
    } else if constexpr (Format::BLOCK > 0) {
      const u32 byte = choose_scale<Format, Format::BLOCK / 8>(row.value);
      if (input.has(token))
        scales.row(span.batch, span.start + token, head)[own_channel() / Format::BLOCK] = static_cast<u8>(byte);
      inverse = fast_reciprocal(Format::scale(byte));
    }
    store_codes<Format>(ROLE == KEYS ? args.k_codes : args.q_codes, input, token, head,
                        Eight::of([&](int c) { return row.value[c] * inverse; }));
  }
};

// Returns the bytes of scale for a block of V's keys, one for each of a lane's eight channels. MXFP8's scales need only
// the largest magnitudes, so a lane can hold just HELD of the block's keys at a time.
template <class Format>
DEVICE u64 choose_value_scales(const InputStretch& input, int first_key, float inverse_descale, const Eight& centre) {
  constexpr int HELD = IS_SAME<Format, Mxfp8> ? 8 : Format::BLOCK;
  u32 bytes[8] = {};
  NO_UNROLL
  for (int first = first_key; first < first_key + Format::BLOCK; first += HELD) {
    Chunk held[HELD];
    UNROLL
    for (int i = 0; i < HELD; i++) held[i] = input.read(first + i);
    UNROLL
    for (int c = 0; c < 8; c++) {
      float block[HELD];
      UNROLL
      for (int i = 0; i < HELD; i++) block[i] = input.centred(held[i], first + i, c, inverse_descale, centre);
      bytes[c] = max(bytes[c], choose_scale<Format, 1>(block));
    }
  }
  u64 all = 0;
  UNROLL
  for (int c = 0; c < 8; c++) all |= u64{bytes[c]} << 8 * c;
  return all;
}

// Quantises a stretch of V. A team takes the keys that share a scale.
template <class Format>
DEVICE void quantise_values(const QuantiseArguments& args, const UsedRows& keys, int stretch, int head) {
  constexpr int RUN = Format::BLOCK ? Format::BLOCK : 16, AT_ONCE = 8;
  const InputStretch input(args, VALUES, keys, head, stretch);
  const float inverse_descale = 1.f / descale_of(args.v_descale, keys.sequence, head);
  const int end = input.has_channels ? min(stretch + STRETCH, keys.end) : 0;
  const float* const centres = args.v_centres.row(keys.sequence, 0, head) + own_channel();
  const Eight centre = Eight::of([&](int c) { return input.has_channels ? centres[c] : 0.f; });
  NO_UNROLL
  for (int run = stretch + lane_index() / TEAM * RUN; run < end; run += TEAMS_IN_WARP * RUN) {
    Eight inverse = Eight::of([&](int /*c*/) { return 1.f; });
    if constexpr (Format::BLOCK > 0) {
      const u64 bytes = choose_value_scales<Format>(input, run, inverse_descale, centre);
      u8* const scales = args.v_scales.row(keys.span.batch, block_of_key<RUN>(keys.span, keys.sequence, run), head);
      store_global(reinterpret_cast<u64*>(scales + own_channel()), bytes);
      inverse = Eight::of([&](int c) { return fast_reciprocal(Format::scale(bytes >> 8 * c & 0xff)); });
    }
    NO_UNROLL
    for (int first = run; first < run + RUN; first += AT_ONCE) {
      Chunk held[AT_ONCE];
      UNROLL
      for (int i = 0; i < AT_ONCE; i++) held[i] = input.read(first + i);
      UNROLL
      for (int i = 0; i < AT_ONCE; i++) {
        const Eight row = Eight::of(
            [&](int c) { return input.centred(held[i], first + i, c, inverse_descale, centre) * inverse.value[c]; });
        store_codes<Format>(args.v_codes, input, first + i, head, row);
      }
    }
  }
}

// Copies a stretch of a V that stays in 16 bits.
DEVICE void copy_values(const QuantiseArguments& args, const UsedRows& keys, int stretch, int head) {
  constexpr int AT_ONCE = 8;
  const InputStretch input(args, VALUES, keys, head, stretch);
  u16* const copy = args.v_codes.first_row(keys.span, head) + own_channel();
  NO_UNROLL
  for (int first = stretch + lane_index() / TEAM * AT_ONCE; first < stretch + STRETCH;
       first += TEAMS_IN_WARP * AT_ONCE) {
    Chunk held[AT_ONCE];
    UNROLL
    for (int i = 0; i < AT_ONCE; i++) held[i] = input.read(first + i);
    UNROLL
    for (int i = 0; i < AT_ONCE; i++) {
      if (input.has(first + i))
        store_global(copy + (first + i) * args.v_codes.token_stride, input.shows(first + i) ? held[i] : Chunk{});
    }
  }
}

template <class Keys, class Values>
DEVICE void quantise_all(const QuantiseArguments& args) {
  if constexpr (!IS_SAME<Keys, Element>) {
    each_stretch<STRETCH, 32>(args, false, args.heads, [&](const UsedRows& rows, int first, int head) {
      RowQuantiser<Keys, QUERIES>(args, rows, first, head).run();
    });
    each_stretch<STRETCH, 32>(args, true, args.kv_heads, [&](const UsedRows& rows, int first, int head) {
      RowQuantiser<Keys, KEYS>(args, rows, first, head).run();
    });
  }
  if constexpr (QUANTISES_VALUES || COPIES_VALUES) {
    each_stretch<STRETCH, 32>(args, true, args.kv_heads, [&](const UsedRows& rows, int first, int head) {
      if constexpr (IS_SAME<Values, Element>) {
        copy_values(args, rows, first, head);
      } else {
        quantise_values<Values>(args, rows, first, head);
      }
    });
  }
}

extern "C" __global__ void __launch_bounds__(ROW_KERNEL_THREADS) quantise(const QuantiseArguments args) {
  join_stream();
  quantise_all<KeyFormat, ValueFormat>(args);
}
