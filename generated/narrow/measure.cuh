// This file has the first two launches of quantising. `measure` finds the mean, minimum and maximum of each channel in
// each segment of a head's tokens. `settle` reduces those, in a fixed order, to the centres of K and V and to the
// descales. Values that are not finite, and keys that no query sees, do not count.
#pragma once

#include "../core/soft_dtypes.cuh"
#include "formats.cuh"
#include "scales.cuh"
#include "stretch.cuh"

// A team of TEAM lanes holds a row, and each lane holds eight of its channels.
constexpr int WIDEST = HEAD_DIM > V_HEAD_DIM ? HEAD_DIM : V_HEAD_DIM;
constexpr int TEAM = WIDEST <= 64 ? 8 : WIDEST <= 128 ? 16 : 32;

DEVICE int own_channel() { return thread_index() % TEAM * 8; }

// DESCALED_PEAK is the magnitude of a tensor's largest value once it is divided by the descale, or 0 if the format
// needs no descale. NVFP4's is half of the format's range, which leaves room for larger block scales.
template <class Format>
constexpr float DESCALED_PEAK = IS_SAME<Format, E4m3>    ? E4m3::LARGEST
                                : IS_SAME<Format, E5m2>  ? E5m2::LARGEST
                                : IS_SAME<Format, Nvfp4> ? E4m3::LARGEST* Nvfp4::LARGEST / 2
                                                         : 0.f;

enum Role { QUERIES, KEYS, VALUES };

// Returns whether a token counts: whether it is a query, or a key that find_keys has not found hidden from all queries.
DEVICE bool counts(const QuantiseArguments& args, Role role, const UsedRows& rows, int head, int token) {
  if (!FINDS_KEYS || role == QUERIES) return rows.has(token);
  return rows.has(token) & (args.shown_keys.first_row(rows.span, head)[clamp(token, rows.first, rows.end - 1)] != 0);
}

// InputHead reads one head of one sequence's 16-bit input.
struct InputHead {
  const u16* first;  // this lane's part of token 0
  i64 token_stride;
  UsedRows rows;
  bool has_channels;

  DEVICE InputHead(const QuantiseArguments& args, Role role, const UsedRows& rows, int head)
      : rows(rows), has_channels(own_channel() < (role == VALUES ? V_HEAD_DIM : HEAD_DIM)) {
    const Strided<u16> tensor = role == QUERIES ? args.q : role == KEYS ? args.k : args.v;
    first = tensor.first_row(rows.span, head) + own_channel(), token_stride = tensor.token_stride;
  }

  DEVICE bool has(int token) const { return has_channels && rows.has(token); }
  DEVICE Chunk read(int token) const {
    return load_global_if(reinterpret_cast<const Chunk*>(first + token * token_stride), has(token));
  }

  // An infinity becomes NaN, which no conversion clamps.
  DEVICE static float value(const Chunk& chunk, int c) {
    const float x = SoftHalf::unpack(chunk.word[c / 2], c % 2);
    return fmaf(x, 0.f, x);
  }
};

// A Summary describes one channel over some tokens, of which the share `weight` counted. Parts are joined with a
// share each, and `finish` then turns their weighted sum into the mean.
struct Summary {
  static constexpr float LARGEST = 0x1.fffffep127f;

  float mean = 0.f, weight = 0.f, least = LARGEST, most = -LARGEST;

  DEVICE void join(const Summary& other, float share) {
    mean = fmaf(other.mean, share, mean), weight += share;
    least = fminf(least, other.least), most = fmaxf(most, other.most);
  }

  DEVICE Summary finish() const {
    return {weight > 0.f ? clamped(mean / weight, least, most) : 0.f, weight, least, most};
  }

  // Returns the value nearest to the mean whose subtraction makes no value larger. A float's error grows with its size,
  // so such a centre costs no key any accuracy, not even one that takes most of the weight. It is 0 unless all the
  // values have one sign.
  DEVICE float safe_centre() const { return clamped(mean, fminf(2.f * most, 0.f), fmaxf(2.f * least, 0.f)); }

  // Returns the greatest distance of a value from a centre.
  DEVICE float reach(float centre) const { return fmaxf(most - centre, centre - least); }

 private:
  DEVICE static float clamped(float x, float low, float high) { return fminf(fmaxf(x, low), high); }
};

// Summaries lie as [sequence, head, segment, channel], where the heads are Q's, then K's, then V's.
DEVICE Summary* summaries_of(const QuantiseArguments& args, i64 sequence, Role role, int head, int segment) {
  const u32 plane = head + (role == QUERIES ? 0 : args.heads) + (role == VALUES ? args.kv_heads : 0);
  const i64 index = (sequence * (args.heads + 2 * args.kv_heads) + plane) * SEGMENTS + segment;
  return reinterpret_cast<Summary*>(args.summaries) + index * WIDEST;
}

DEVICE int rows_in_segment(const UsedRows& rows, int segment) {
  const int length = segment_length(rows.span.count);
  return max(min(rows.end, (segment + 1) * length) - max(rows.first, segment * length), 0);
}

DEVICE void measure_segment(const QuantiseArguments& args, Role role, int sequence, int head, int segment) {
  constexpr int TEAMS = ROW_KERNEL_THREADS / TEAM, AT_ONCE = 8;
  const InputHead input(args, role, UsedRows(args, sequence, role != QUERIES), head);
  const int first = max(input.rows.first, segment * static_cast<int>(segment_length(input.rows.span.count)));
  const int count = rows_in_segment(input.rows, segment), team = thread_index() / TEAM;
  const float share = 1.f / static_cast<float>(max(count, 1));
  Summary own[8];
  NO_UNROLL
  for (int row = team; row < count; row += TEAMS * AT_ONCE) {
    Chunk held[AT_ONCE];
    bool is_counted[AT_ONCE];
    UNROLL
    for (int i = 0; i < AT_ONCE; i++) {
      const int token = row + i * TEAMS < count ? first + row + i * TEAMS : -1;
      held[i] = input.read(token), is_counted[i] = counts(args, role, input.rows, head, token);
    }
    UNROLL
    for (int i = 0; i < 8 * AT_ONCE; i++) {
      const float x = input.value(held[i / 8], i % 8);
      if (x == x && is_counted[i / 8]) own[i % 8].join({x, 1.f, x, x}, share);
    }
  }

  auto& of_teams = shared_memory<Summary[TEAMS][8 * TEAM]>();
  sync_cta();  // the segment before is summed up
  UNROLL
  for (int c = 0; c < 8; c++) of_teams[team][own_channel() + c] = own[c].finish();
  sync_cta();
  if (thread_index() >= WIDEST) return;
  Summary all;
  for (int i = 0; i < TEAMS; i++) all.join(of_teams[i][thread_index()], of_teams[i][thread_index()].weight);
  summaries_of(args, sequence, role, head, segment)[thread_index()] = all.finish();
}

extern "C" __global__ void __launch_bounds__(ROW_KERNEL_THREADS) measure(const QuantiseArguments args) {
  join_stream();
  const int q_heads = SMOOTHS_QUERIES || DESCALED_PEAK<KeyFormat> > 0 ? args.heads : 0;
  const int k_heads = QUANTISES_KEYS ? args.kv_heads : 0;
  const u32 planes = q_heads + k_heads + (QUANTISES_VALUES ? args.kv_heads : 0);
  NO_UNROLL
  for (u64 index = cta_index(); index < u64{args.sequences} * SEGMENTS * planes; index += cta_count()) {
    const int plane = index % planes, segment = index / planes % SEGMENTS, sequence = index / planes / SEGMENTS;
    const Role role = plane < q_heads ? QUERIES : plane < q_heads + k_heads ? KEYS : VALUES;
    measure_segment(args, role, sequence, plane - (role == QUERIES ? 0 : q_heads) - (role == VALUES ? k_heads : 0),
                    segment);
  }
}

DEVICE float* key_means_of(const QuantiseArguments& args, i64 sequence, int kv_head) {
  return args.key_means + (sequence * args.kv_heads + kv_head) * HEAD_DIM;
}

// A whole warp calls this, and each lane passes the largest magnitude that it found as `reach`. Returns the descale.
template <class Format>
DEVICE float store_descale(const Strided<float>& descale, int sequence, int kv_head, float reach) {
  if constexpr ((DESCALED_PEAK<Format>) > 0) {
    UNROLL
    for (int lanes = 1; lanes < 32; lanes *= 2) reach = fmaxf(reach, shuffle_xor(reach, lanes));
    return *descale.row(sequence, 0, kv_head) = reach > 0.f ? fmaxf(reach / DESCALED_PEAK<Format>, 0x1p-60f) : 1.f;
  } else {
    return 1.f;
  }
}

DEVICE void settle_head(const QuantiseArguments& args, int sequence, int kv_head) {
  const UsedRows keys(args, sequence, true);
  const auto of_keys = [&](Role role, int channel) {
    Summary all;
    UNROLL
    for (int segment = 0; segment < SEGMENTS; segment++) {
      const float share =
          static_cast<float>(rows_in_segment(keys, segment)) / static_cast<float>(max(keys.end - keys.first, 1));
      const Summary part = summaries_of(args, sequence, role, kv_head, segment)[channel];
      all.join(part, share * part.weight);
    }
    return all.finish();
  };
  float q_reach = 0.f, k_reach = 0.f, v_reach = 0.f;
  for (int channel = lane_index(); QUANTISES_KEYS && channel < HEAD_DIM; channel += 32) {
    const Summary k = of_keys(KEYS, channel);
    const float centre = key_means_of(args, sequence, kv_head)[channel] = CENTRES_KEYS ? k.mean : 0.f;
    k_reach = fmaxf(k_reach, k.reach(centre));
    for (u32 i = 0; (DESCALED_PEAK<KeyFormat>) > 0 && i < args.group * SEGMENTS; i++) {
      const Summary q = summaries_of(args, sequence, QUERIES, kv_head * args.group, i)[channel];
      q_reach = fmaxf(q_reach, q.reach(SMOOTHS_QUERIES ? q.mean : 0.f));
    }
  }
  // V's centres are stored divided by its descale, as its codes are. That must not overflow even if V is constant.
  float* const v_centres = args.v_centres.row(sequence, 0, kv_head);
  for (int channel = lane_index(); QUANTISES_VALUES && channel < V_HEAD_DIM; channel += 32) {
    const Summary v = of_keys(VALUES, channel);
    const float centre = v_centres[channel] = v.safe_centre();
    v_reach = fmaxf(v_reach, fmaxf(v.reach(centre), fabsf(centre) * 0x1p-12f));
  }
  store_descale<KeyFormat>(args.q_descale, sequence, kv_head, q_reach);
  store_descale<KeyFormat>(args.k_descale, sequence, kv_head, k_reach);
  const float v_descale = store_descale<ValueFormat>(args.v_descale, sequence, kv_head, v_reach);
  for (int channel = lane_index(); QUANTISES_VALUES && channel < V_HEAD_DIM; channel += 32)
    v_centres[channel] /= v_descale;
}

extern "C" __global__ void __launch_bounds__(32) settle(const QuantiseArguments args) {
  join_stream();
  NO_UNROLL
  for (u64 index = cta_index(); index < u64{args.sequences} * args.kv_heads; index += cta_count()) {
    settle_head(args, static_cast<int>(index / args.kv_heads), static_cast<int>(index % args.kv_heads));
  }
}
