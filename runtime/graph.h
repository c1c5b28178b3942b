// A graph is a user's mask and score functions, as one list of nodes. Lua and Python trace functions to its text, which
// docs/formats.md defines, and this is the only parser of that text. For example, k <= q is "q; k; le 1 0; mask 2".
#pragma once

#include "text.h"

enum {
  FK_MAX_NODES = 512,
  FK_MAX_INPUTS = 64,
  FK_MAX_GRAPH_BYTES = 1 << 15,
  FK_GRAPH_NAME_BYTES = 32,
  FK_NO_NODE = -1
};

// Types are ordered: an operation converts its operands to the highest type among them.
typedef enum fk_type { FK_BOOL, FK_INT, FK_FLOAT } fk_type;

// Each entry is X(name, operands, the lowest type that it computes in, the highest that it takes). The first five are
// the functions' arguments. A load has an operand for each axis.
// clang-format off
#define FK_OPERATORS(X)                                                                                               \
  X(s, 0, FLOAT, FLOAT) X(b, 0, INT, INT) X(h, 0, INT, INT) X(q, 0, INT, INT) X(k, 0, INT, INT)                       \
  X(bool, 0, BOOL, BOOL) X(int, 0, INT, INT) X(float, 0, FLOAT, FLOAT) X(scalar, 0, INT, FLOAT) X(load, 0, INT, INT)  \
  X(add, 2, BOOL, FLOAT) X(sub, 2, INT, FLOAT) X(mul, 2, BOOL, FLOAT) X(div, 2, FLOAT, FLOAT)                         \
  X(floor_div, 2, INT, FLOAT) X(mod, 2, INT, FLOAT) X(pow, 2, FLOAT, FLOAT)                                           \
  X(min, 2, BOOL, FLOAT) X(max, 2, BOOL, FLOAT) X(abs, 1, INT, FLOAT) X(floor, 1, INT, FLOAT)                         \
  X(and, 2, BOOL, INT) X(or, 2, BOOL, INT) X(xor, 2, BOOL, INT) X(not, 1, BOOL, INT)                                  \
  X(shift_left, 2, INT, INT) X(shift_right, 2, INT, INT)                                                              \
  X(lt, 2, INT, FLOAT) X(le, 2, INT, FLOAT) X(eq, 2, INT, FLOAT) X(select, 3, BOOL, FLOAT)                            \
  X(exp, 1, FLOAT, FLOAT) X(log, 1, FLOAT, FLOAT) X(tanh, 1, FLOAT, FLOAT) X(sqrt, 1, FLOAT, FLOAT)                   \
  X(to_bool, 1, BOOL, FLOAT) X(to_int, 1, INT, FLOAT) X(to_float, 1, FLOAT, FLOAT)

// The dtypes of inputs. Each entry is X(name, bytes, the type of an element once it is loaded).
#define FK_INPUT_DTYPES(X)                                                                                            \
  X(bool, 1, BOOL) X(uint8, 1, INT) X(int32, 4, INT) X(int64, 8, INT)                                                 \
  X(fp16, 2, FLOAT) X(bf16, 2, FLOAT) X(fp32, 4, FLOAT)

typedef enum fk_operator {
#define X(name, operands, lowest, highest) FK_OP_##name,
  FK_OPERATORS(X)
#undef X
} fk_operator;

typedef enum fk_input_dtype {
#define X(name, bytes, type) FK_ITEM_##name,
  FK_INPUT_DTYPES(X)
#undef X
} fk_input_dtype;
// clang-format on

typedef struct fk_node {
  fk_operator op;
  fk_type type, working_type;  // of the result, and of the operands once they are converted
  int operand_count, operands[FK_INPUT_AXES];
  int64_t value;  // a constant's value, as the bits of an FP32 if it is a float; or the index of the input that is read
  unsigned uses;  // bit FK_OP_s is set if the node depends on s, and likewise for the other arguments
} fk_node;

typedef struct fk_graph_input {
  char name[FK_GRAPH_NAME_BYTES];
  fk_input_dtype dtype;
  bool is_scalar, is_learned;  // a learned tensor gets a gradient in the backward
  int axes;
} fk_graph_input;

typedef struct fk_graph {
  int64_t id;  // the value of fk_problem.functions: 60 bits of the text's hash, never 0
  char name[FK_GRAPH_NAME_BYTES];
  int node_count, input_count;
  int mask, score;  // the node of each function's result, or FK_NO_NODE
  fk_node nodes[FK_MAX_NODES];
  fk_graph_input inputs[FK_MAX_INPUTS];
  char text[];
} fk_graph;

// The caller frees the graph with free(). On failure there is nothing to free.
fk_status fk_graph_parse(fk_text text, fk_graph** graph);

const char* fk_operator_name(fk_operator op);
const char* fk_input_dtype_name(fk_input_dtype dtype);
size_t fk_input_item_bytes(fk_input_dtype dtype);
