// Derives a trial's sequences, holes, masks and bias from hashes of their indices.
#include "scene.h"

#include "facts.h"

enum { UNSEEN_EVERY = 11, UNSEEN_KEY = 3 };  // the custom mask hides every 11th of the first 256 keys, from key 3

uint64_t fk_split_mix(uint64_t seed, uint64_t n) {
  uint64_t bits = seed + (n + 1) * UINT64_C(0x9e3779b97f4a7c15);
  bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
  bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
  return bits ^ bits >> 31;
}

static uint64_t draw(int64_t a, int64_t b, int64_t c) {
  return fk_split_mix((uint64_t)a, (uint64_t)b << 32 | (uint64_t)c);
}

// Returns the first token of a varlen sequence. Of every eight sequences, the one at index `empty` has no tokens, so
// that the third has no queries and the sixth no keys.
static int64_t packed_start(int64_t index, int64_t batch, int64_t tokens, int64_t empty) {
  const int64_t margin = tokens >= 16 ? 3 : 0;
  if (index % 8 == empty + 1 && index < batch) index--;
  const double uneven = index > 0 && index < batch ? (double)(fk_split_mix(0, (uint64_t)index) % 64) / 128 : 0;
  return margin + (int64_t)(((double)index + uneven) / (double)batch * (double)(tokens - 2 * margin));
}

fk_sequence fk_sequence_of(const fk_problem* p, int64_t index) {
  fk_sequence s = {index, index, 0, p->q_len, index, 0, p->kv_len};
  if (p->packed) {
    s.q_entry = 0, s.q_start = packed_start(index, p->batch, p->q_len, 2);
    s.q_len = packed_start(index + 1, p->batch, p->q_len, 2) - s.q_start;
  }
  if (p->cached) {
    s.kv_start = index % 2 && p->kv_len > 5 ? 5 : 0;
    s.kv_len -= s.kv_start + index % 4 * 3;
    if (s.kv_len < 0) s.kv_len = 0;
  } else if (p->packed) {
    s.kv_entry = 0, s.kv_start = packed_start(index, p->batch, p->kv_len, 5);
    s.kv_len = packed_start(index + 1, p->batch, p->kv_len, 5) - s.kv_start;
  }
  return s;
}

// Holes come in runs of 7 keys, and every second block of 256 keys has none.
bool fk_key_is_valid(const fk_problem* p, int64_t entry, int64_t key) {
  return !(p->holes || p->indices) || key / 256 % 2 || draw(1, entry, key / 7) % 4;
}

int64_t fk_key_position(int64_t key) { return key - key / 5; }

static bool is_unseen(int64_t key) { return key < 256 && key % UNSEEN_EVERY == UNSEEN_KEY; }

bool fk_key_is_used(const fk_problem* p, const fk_sequence* s, int64_t key) {
  if (p->block_sparse && key % p->block_keys >= fk_block_length(p, key / p->block_keys)) return false;
  return fk_key_is_valid(p, s->kv_entry, s->kv_start + key) && !(fk_is_custom(p->mask) && is_unseen(key));
}

bool fk_tree_shows(int64_t query, int64_t other_query) {
  return query == other_query || draw(2, query, other_query) % 2;
}

int64_t fk_plane_count(const fk_problem* p) {
  return (double)p->heads * (double)p->q_len * (double)p->kv_len < 0x1p22 ? p->heads : 1;
}

// Each cell of 128 queries by 128 keys is random, full or empty.
bool fk_custom_shows(int64_t plane, int64_t query, int64_t key) {
  const int64_t kind = (plane + query / 128 + key / 128 * 2) % 3;
  return !is_unseen(key) && (kind == 1 || (kind == 0 && draw(3 + plane, query, key) % 2));
}

static int64_t key_blocks(const fk_problem* p) { return (p->kv_len + p->block_keys - 1) / p->block_keys; }

static int64_t list_step(const fk_problem* p) {
  return p->list_length < key_blocks(p) ? key_blocks(p) / p->list_length : 1;
}

int64_t fk_listed_block(const fk_problem* p, int64_t entry, int64_t plane, int64_t row, int64_t place) {
  if (place >= key_blocks(p)) return -1;
  return (int64_t)((draw(entry, plane, row) % 65536 + (uint64_t)(place * list_step(p))) % (uint64_t)key_blocks(p));
}

bool fk_layout_keeps(const fk_problem* p, int64_t entry, int64_t plane, int64_t row, int64_t column) {
  if (!p->list_length) return draw(entry * p->layout_heads + plane, row, column) % 3;
  const int64_t ahead = (column + key_blocks(p) - fk_listed_block(p, entry, plane, row, 0)) % key_blocks(p);
  return ahead % list_step(p) == 0 && ahead / list_step(p) < p->list_length;
}

int64_t fk_block_length(const fk_problem* p, int64_t column) {
  return column % 3 == 1 ? (int64_t)(draw(4, 0, column) % (uint64_t)p->block_keys) : p->block_keys;
}

// The bias is a multiple of 1/16 from -2 to 2, and so is exact in FP16, BF16 and FP32.
double fk_bias_of(int64_t plane, int64_t query, int64_t key) {
  return (double)(draw(~plane, query, key) % 64) / 16 - 2;
}
