// Makes up the inputs of users' functions, and evaluates a graph on them, as the reference for checks.
#include <math.h>

#include "hash.h"
#include "scene.h"

// The last axis is shorter than the longest sequences of the cases, so that some indices are out of range.
enum { LAST_SIZE = 1000, OTHER_SIZE = 3, RUN = 73 };

int64_t fk_input_size(const fk_graph_input* input, int axis) { return axis + 1 < input->axes ? OTHER_SIZE : LAST_SIZE; }

// Integers rise in runs, as the numbers of documents do. Floats are multiples of 1/64, which every dtype holds.
double fk_input_value(const fk_graph_input* input, int64_t index) {
  const uint64_t seed = XXH64(input->name, strlen(input->name), 0), bits = fk_split_mix(seed, (uint64_t)index);
  if (input->is_scalar) return input->dtype == FK_ITEM_fp32 ? 2 + (double)(bits % 4) : 40 + (double)(bits % 100);
  if (input->dtype == FK_ITEM_bool) return bits % 8 == 0;
  if (input->dtype >= FK_ITEM_fp16) return ((double)(bits % 129) - 64) / 64;
  const int64_t run = (index % LAST_SIZE + index / LAST_SIZE * 11 + (int64_t)(seed % RUN)) / RUN;
  return (double)run;
}

static double load(const fk_graph* graph, const fk_node* node, const fk_dual* operands) {
  const fk_graph_input* input = &graph->inputs[node->value];
  int64_t index = 0;
  for (int axis = 0; axis < input->axes; axis++) {
    const double size = (double)fk_input_size(input, axis), at = operands[axis].value;
    index = index * (int64_t)size + (int64_t)fmax(0, fmin(at < 0 ? at + size : at, size - 1));
  }
  return fk_input_value(input, index);
}

static int64_t floor_quotient(int64_t a, int64_t b) { return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0; }

// The result is exact, and the caller cuts it to 32 bits.
static int64_t of_integers(const fk_node* node, int64_t a, int64_t b) {
  switch (node->op) {  // clang-format off
    case FK_OP_mul: return a * b;
    case FK_OP_floor_div: return floor_quotient(a, b);
    case FK_OP_mod: return b ? a - floor_quotient(a, b) * b : 0;
    case FK_OP_and: return a & b;
    case FK_OP_or: return a | b;
    case FK_OP_xor: return a ^ b;
    case FK_OP_not: return node->type == FK_BOOL ? !a : ~a;
    case FK_OP_shift_left: return b >= 0 && b < 32 ? a * (INT64_C(1) << b) : 0;
    default: return floor_quotient(a, INT64_C(1) << (b >= 0 && b < 32 ? b : 31));  // shift_right
  }  // clang-format on
}

// The factor of a derivative may be infinite where that derivative is 0.
static double chained(double factor, double derivative) { return derivative == 0 ? 0 : factor * derivative; }

static fk_dual of_numbers(fk_operator op, fk_dual first, fk_dual second) {
  const double a = first.value, b = second.value, da = first.derivative, db = second.derivative;
  switch (op) {  // clang-format off
    case FK_OP_add: return (fk_dual){a + b, da + db};
    case FK_OP_sub: return (fk_dual){a - b, da - db};
    case FK_OP_mul: return (fk_dual){a * b, chained(b, da) + chained(a, db)};
    case FK_OP_div: return (fk_dual){a / b, chained(1 / b, da) - chained(a / b / b, db)};
    case FK_OP_floor_div: return (fk_dual){floor(a / b), 0};
    case FK_OP_mod: return (fk_dual){a - floor(a / b) * b, da - chained(floor(a / b), db)};
    case FK_OP_pow: return (fk_dual){pow(a, b), chained(b * pow(a, b - 1), da) + chained(pow(a, b) * log(a), db)};
    case FK_OP_min: return a < b || isnan(a) ? first : second;
    case FK_OP_max: return a > b || isnan(a) ? first : second;
    case FK_OP_abs: return (fk_dual){fabs(a), a > 0 ? da : a < 0 ? -da : 0};
    case FK_OP_floor: return (fk_dual){floor(a), 0};
    case FK_OP_lt: return (fk_dual){a < b, 0};
    case FK_OP_le: return (fk_dual){a <= b, 0};
    case FK_OP_eq: return (fk_dual){a == b, 0};
    case FK_OP_exp: return (fk_dual){exp(a), chained(exp(a), da)};
    case FK_OP_log: return (fk_dual){log(a), chained(1 / a, da)};
    case FK_OP_tanh: return (fk_dual){tanh(a), chained(1 - tanh(a) * tanh(a), da)};
    case FK_OP_sqrt: return (fk_dual){sqrt(a), chained(0.5 / sqrt(a), da)};
    case FK_OP_to_int: return (fk_dual){isnan(a) ? 0 : trunc(fmax(INT32_MIN, fmin(a, INT32_MAX))), 0};
    default: return first;  // to_bool and to_float, which the caller converts
  }  // clang-format on
}

static fk_dual of_node(const fk_graph* graph, const fk_node* node, const fk_dual* operands, const double* arguments) {
  const union {
    uint32_t bits;
    float value;
  } constant = {(uint32_t)node->value};
  if (node->op <= FK_OP_k) return (fk_dual){arguments[node->op], node->op == FK_OP_s};
  if (node->op <= FK_OP_float) return (fk_dual){node->op == FK_OP_float ? constant.value : (double)node->value, 0};
  if (node->op <= FK_OP_load) return (fk_dual){load(graph, node, operands), 0};
  if (node->op == FK_OP_select) return operands[operands[0].value != 0 ? 1 : 2];
  const bool is_bitwise = node->op >= FK_OP_and && node->op <= FK_OP_shift_right;
  const bool may_be_huge = node->op == FK_OP_mul || node->op == FK_OP_floor_div || node->op == FK_OP_mod;
  if (!is_bitwise && !(may_be_huge && node->type != FK_FLOAT)) return of_numbers(node->op, operands[0], operands[1]);
  return (fk_dual){(int32_t)of_integers(node, (int64_t)operands[0].value, (int64_t)operands[1].value), 0};
}

// A float that does not depend on the score is rounded to FP32, as in the kernel, since it may become an index.
static fk_dual converted(fk_dual x, fk_type type, unsigned uses) {
  if (type == FK_BOOL) return (fk_dual){x.value != 0, 0};
  if (type == FK_INT) return (fk_dual){(int32_t)(int64_t)x.value, 0};
  return uses >> FK_OP_s & 1 ? x : (fk_dual){(float)x.value, 0};
}

fk_dual fk_evaluate(const fk_graph* graph, int node, const double arguments[5]) {
  fk_dual values[FK_MAX_NODES], value = {0};
  for (int i = 0; i <= node; i++) {
    const fk_node* n = &graph->nodes[i];
    fk_dual operands[FK_INPUT_AXES] = {0};
    for (int j = 0; j < n->operand_count; j++) {
      operands[j] = converted(values[n->operands[j]], n->working_type, graph->nodes[n->operands[j]].uses);
    }
    value = values[i] = converted(of_node(graph, n, operands, arguments), n->type, n->uses);
  }
  return value;
}
