// Parses a graph's text, and finds the type of each node.
#include "graph.h"

#include <stdlib.h>

#include "hash.h"

// clang-format off
static const struct {
  const char* name;
  int operand_count;
  fk_type lowest, highest;
} operators[] = {
#define X(name, operands, lowest, highest) {#name, operands, FK_##lowest, FK_##highest},
  FK_OPERATORS(X)
#undef X
};

static const struct {
  const char* name;
  size_t bytes;
  fk_type type;
} dtypes[] = {
#define X(name, bytes, type) {#name, bytes, FK_##type},
  FK_INPUT_DTYPES(X)
#undef X
};
// clang-format on

const char* fk_operator_name(fk_operator op) { return operators[op].name; }
const char* fk_input_dtype_name(fk_input_dtype dtype) { return dtypes[dtype].name; }
size_t fk_input_item_bytes(fk_input_dtype dtype) { return dtypes[dtype].bytes; }

static fk_text next_word(fk_text* statement) {
  *statement = fk_text_trim(*statement);
  return fk_text_until(statement, ' ');
}

static bool has_more(fk_text statement) { return fk_text_length(fk_text_trim(statement)) > 0; }

static fk_status read_number(fk_text* statement, int64_t least, int64_t most, int64_t* value) {
  if (fk_text_integer(next_word(statement), value) && *value >= least && *value <= most) return FK_OK;
  return FK_FAIL(FK_INVALID, "a whole number from %lld to %lld is needed", (long long)least, (long long)most);
}

static fk_status read_node_number(const fk_graph* graph, fk_text* statement, int* node) {
  int64_t number = 0;
  if (read_number(statement, 0, graph->node_count - 1, &number)) {
    return FK_FAIL(FK_INVALID, "an operand must be the number of an earlier node");
  }
  *node = (int)number;
  return FK_OK;
}

static fk_status read_name(fk_text* statement, char name[FK_GRAPH_NAME_BYTES]) {
  const fk_text word = next_word(statement);
  const size_t length = (size_t)fk_text_length(word);
  if (length < FK_GRAPH_NAME_BYTES) memcpy(name, word.at, length), name[length] = '\0';
  const char* allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  if (length && length < FK_GRAPH_NAME_BYTES && strspn(name, allowed) == length) return FK_OK;
  return FK_FAIL(FK_INVALID, "a name must have 1 to %d letters, digits or underscores", FK_GRAPH_NAME_BYTES - 1);
}

static fk_status read_dtype(fk_text* statement, fk_input_dtype* dtype) {
  const fk_text word = next_word(statement);
  for (size_t i = 0; i < FK_COUNT(dtypes); i++) {
    if (fk_text_is(word, dtypes[i].name)) return *dtype = (fk_input_dtype)i, FK_OK;
  }
  return FK_FAIL(FK_INVALID, "the dtype must be bool, uint8, int32, int64, fp16, bf16 or fp32");
}

// An input is declared by its first use, and later uses must agree with that.
static fk_status find_input(fk_graph* graph, const fk_graph_input* used, int64_t* index) {
  for (*index = 0; *index < graph->input_count; ++*index) {
    const fk_graph_input* known = &graph->inputs[*index];
    if (strcmp(known->name, used->name) != 0) continue;
    if (known->dtype == used->dtype && known->is_scalar == used->is_scalar && known->axes == used->axes) return FK_OK;
    return FK_FAIL(FK_INVALID, "the input '%s' was read before with another dtype or count of axes", used->name);
  }
  if (graph->input_count == FK_MAX_INPUTS) return FK_FAIL(FK_INVALID, "there are over %d inputs", FK_MAX_INPUTS);
  graph->inputs[graph->input_count++] = *used;
  return FK_OK;
}

static fk_status read_operands(const fk_graph* graph, fk_text* statement, fk_node* node) {
  for (; has_more(*statement); node->operand_count++) {
    if (node->operand_count == FK_INPUT_AXES) return FK_FAIL(FK_INVALID, "there are over %d operands", FK_INPUT_AXES);
    FK_TRY(read_node_number(graph, statement, &node->operands[node->operand_count]));
    const fk_node* operand = &graph->nodes[node->operands[node->operand_count]];
    const bool is_condition = node->op == FK_OP_select && node->operand_count == 0;
    if (is_condition && operand->type != FK_BOOL) return FK_FAIL(FK_INVALID, "the condition must be a boolean");
    if (operand->type > operators[node->op].highest) return FK_FAIL(FK_INVALID, "it takes integers, not floats");
    if (operand->type > node->working_type) node->working_type = operand->type;
    node->uses |= operand->uses;
  }
  return FK_OK;
}

static fk_status read_input_node(fk_graph* graph, fk_text* statement, fk_node* node) {
  fk_graph_input input = {.is_scalar = node->op == FK_OP_scalar};
  FK_TRY(read_name(statement, input.name));
  FK_TRY(read_dtype(statement, &input.dtype));
  if (input.is_scalar && input.dtype != FK_ITEM_int32 && input.dtype != FK_ITEM_fp32) {
    return FK_FAIL(FK_INVALID, "a scalar's dtype must be int32 or fp32");
  }
  if (!input.is_scalar) FK_TRY(read_operands(graph, statement, node));
  input.axes = node->operand_count, node->type = dtypes[input.dtype].type;
  return find_input(graph, &input, &node->value);
}

static fk_type result_type(const fk_node* node) {
  switch (node->op) {
    case FK_OP_lt:
    case FK_OP_le:
    case FK_OP_eq:
    case FK_OP_to_bool:
      return FK_BOOL;
    case FK_OP_to_int:
      return FK_INT;
    default:
      return node->working_type;
  }
}

static fk_status read_node(fk_graph* graph, fk_text* statement, fk_node* node) {
  node->type = node->working_type = operators[node->op].lowest;
  node->uses = node->op <= FK_OP_k ? 1U << node->op : 0;
  if (node->op == FK_OP_bool) return read_number(statement, 0, 1, &node->value);
  if (node->op == FK_OP_int) return read_number(statement, INT32_MIN, INT32_MAX, &node->value);
  if (node->op == FK_OP_float) return read_number(statement, 0, UINT32_MAX, &node->value);
  if (node->op == FK_OP_scalar || node->op == FK_OP_load) return read_input_node(graph, statement, node);
  FK_TRY(read_operands(graph, statement, node));
  node->type = result_type(node);
  if (node->operand_count == operators[node->op].operand_count) return FK_OK;
  return FK_FAIL(FK_INVALID, "it takes %d operands", operators[node->op].operand_count);
}

static fk_status read_mask(fk_graph* graph, fk_text* statement) {
  FK_TRY(read_node_number(graph, statement, &graph->mask));
  if (graph->nodes[graph->mask].type != FK_BOOL) return FK_FAIL(FK_INVALID, "a mask must give a boolean");
  return graph->nodes[graph->mask].uses >> FK_OP_s & 1 ? FK_FAIL(FK_INVALID, "a mask cannot read the score") : FK_OK;
}

static fk_status read_learn(fk_graph* graph, fk_text* statement) {
  const fk_text name = next_word(statement);
  for (fk_graph_input* input = graph->inputs; input < graph->inputs + graph->input_count; input++) {
    if (!fk_text_is(name, input->name) || input->is_scalar || dtypes[input->dtype].type != FK_FLOAT) continue;
    input->is_learned = true;
    return FK_OK;
  }
  return FK_FAIL(FK_INVALID, "only a tensor of floats that was loaded before can be learned");
}

static fk_status read_statement(fk_graph* graph, fk_text* statement) {
  const fk_text word = next_word(statement);
  if (fk_text_is(word, "name") && !*graph->name) return read_name(statement, graph->name);
  if (fk_text_is(word, "learn")) return read_learn(graph, statement);
  if (fk_text_is(word, "mask") && graph->mask == FK_NO_NODE) return read_mask(graph, statement);
  if (fk_text_is(word, "score") && graph->score == FK_NO_NODE) return read_node_number(graph, statement, &graph->score);
  if (graph->node_count == FK_MAX_NODES) return FK_FAIL(FK_INVALID, "there are over %d nodes", FK_MAX_NODES);
  for (size_t op = 0; op < FK_COUNT(operators); op++) {
    if (!fk_text_is(word, operators[op].name)) continue;
    graph->nodes[graph->node_count].op = (fk_operator)op;
    FK_TRY(read_node(graph, statement, &graph->nodes[graph->node_count]));
    graph->node_count++;
    return FK_OK;
  }
  return FK_FAIL(FK_INVALID, "that is no operator, or is there twice");
}

static fk_status read_statements(fk_graph* graph, fk_text text) {
  for (const char* at = text.at; at < text.end; at++) {  // the text goes between quotes, on one line of a descriptor
    if (*at < ' ' || *at > '~' || *at == '"')
      return FK_FAIL(FK_INVALID, "the functions' text has the byte %d", *at & 255);
  }
  while (text.at < text.end) {
    const fk_text whole = fk_text_trim(fk_text_until(&text, ';'));
    fk_text rest = whole;
    fk_status status = read_statement(graph, &rest);
    if (!status && has_more(rest)) status = FK_FAIL(FK_INVALID, "it has too many words");
    if (status) {
      const int shown = fk_text_length(whole) < 60 ? fk_text_length(whole) : 60;
      return FK_FAIL(status, "in the functions' '%.*s': %s", shown, whole.at, fk_last_error());
    }
  }
  if (graph->mask != FK_NO_NODE || graph->score != FK_NO_NODE) return FK_OK;
  return FK_FAIL(FK_INVALID, "the functions' text has neither a mask nor a score");
}

fk_status fk_graph_parse(fk_text text, fk_graph** graph) {
  const size_t length = (size_t)(text.end - text.at);
  *graph = NULL;
  if (length > FK_MAX_GRAPH_BYTES)
    return FK_FAIL(FK_INVALID, "the functions' text has over %d bytes", FK_MAX_GRAPH_BYTES);
  fk_graph* parsed = calloc(1, sizeof *parsed + length + 1);
  if (!parsed) return FK_NO_MEMORY();
  memcpy(parsed->text, text.at, length);
  parsed->id = (int64_t)(XXH64(text.at, length, 0) >> 4 | 1), parsed->mask = parsed->score = FK_NO_NODE;
  const fk_status status = read_statements(parsed, text);
  if (status) return free(parsed), status;
  *graph = parsed;
  return FK_OK;
}
