// Defines the contents of a trial's features: sequence lengths, holes, positions, tree, custom mask and bias. Each is a
// pure function of the problem, so the reference needs none of the device's arrays.
#pragma once

#include <stdbool.h>

#include "dtype.h"
#include "graph.h"

// A sequence's queries, and likewise its keys, are a range of tokens within one entry of the batch axis.
typedef struct fk_sequence {
  int64_t index, q_entry, q_start, q_len, kv_entry, kv_start, kv_len;
} fk_sequence;

// Returns the n-th number of the SplitMix64 generator.
uint64_t fk_split_mix(uint64_t seed, uint64_t n);

// A varlen batch gets uneven sequences, some of them empty, and unused tokens at each end. In a KV cache, sequences get
// left padding and spare room.
fk_sequence fk_sequence_of(const fk_problem* problem, int64_t index);

// Keys count from the start of the batch entry.
bool fk_key_is_valid(const fk_problem* problem, int64_t entry, int64_t key);
int64_t fk_key_position(int64_t key);

// Returns whether holes, the custom mask and a short block leave the key visible. A trial leaves the other keys NaN.
bool fk_key_is_used(const fk_problem* problem, const fk_sequence* sequence, int64_t key);

bool fk_tree_shows(int64_t query, int64_t other_query);

// A plane is one [query, key] matrix of the custom mask or the bias. The batch shares its planes; each head has its own
// unless that would be large, and then all share one.
int64_t fk_plane_count(const fk_problem* problem);
bool fk_custom_shows(int64_t plane, int64_t query, int64_t key);
double fk_bias_of(int64_t plane, int64_t query, int64_t key);

// A block-sparse layout keeps about two blocks in three, or with lists as many as each holds, at even steps. The batch
// shares the lengths of its blocks of keys, of which one in three is short.
int64_t fk_listed_block(const fk_problem* problem, int64_t entry, int64_t plane, int64_t row, int64_t place);
bool fk_layout_keeps(const fk_problem* problem, int64_t entry, int64_t plane, int64_t row, int64_t column);
int64_t fk_block_length(const fk_problem* problem, int64_t column);

// The inputs of users' functions are contiguous tensors of these sizes. `index` counts all of an input's elements.
int64_t fk_input_size(const fk_graph_input* input, int axis);
double fk_input_value(const fk_graph_input* input, int64_t index);

// A value of a function, and its derivative by the score.
typedef struct fk_dual {
  double value, derivative;
} fk_dual;

// Evaluates a node of a graph on those inputs, for the arguments s, b, h, q and k.
fk_dual fk_evaluate(const fk_graph* graph, int node, const double arguments[5]);
