// Compiles a descriptor's expressions by precedence climbing, and evaluates the resulting programs.
#include "expression.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 32 };

// clang-format off
typedef enum {
  OR, AND, EQUAL, UNEQUAL, AT_MOST, AT_LEAST, LESS, GREATER, ADD, SUBTRACT, MULTIPLY, DIVIDE, REMAINDER,
  MIN, MAX, CEIL_DIV, SELECT, WITHIN,
} operation_code;

static const struct {
  const char* token;
  int precedence;
} operators[] = {
  [OR] = {"or", 1}, [AND] = {"and", 2},
  [EQUAL] = {"==", 3}, [UNEQUAL] = {"!=", 3}, [AT_MOST] = {"<=", 3}, [AT_LEAST] = {">=", 3},
  [LESS] = {"<", 3}, [GREATER] = {">", 3},
  [ADD] = {"+", 4}, [SUBTRACT] = {"-", 4},
  [MULTIPLY] = {"*", 5}, [DIVIDE] = {"/", 5}, [REMAINDER] = {"%", 5},
};

static const struct {
  const char* name;
  operation_code code;
  int arity;
} functions[] = {
  {"min", MIN, 2}, {"max", MAX, 2}, {"ceil_div", CEIL_DIV, 2}, {"select", SELECT, 3}, {"within", WITHIN, 3},
};
// clang-format on

// ---- Evaluation

static int64_t saturated(bool positive) { return positive ? INT64_MAX : INT64_MIN; }

static int64_t remainder_of(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  return a >= 0 && b > 0 && (b & (b - 1)) == 0 ? a & (b - 1) : a % b;  // alignment tests skip the slow division
}

static int64_t quotient_of(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 && a == INT64_MIN ? INT64_MAX : a / b; }

static int64_t evaluate(operation_code code, int64_t a, int64_t b, int64_t c) {
  int64_t result = 0;
  switch (code) {  // clang-format off
    case OR: return a || b;
    case AND: return a && b;
    case EQUAL: return a == b;
    case UNEQUAL: return a != b;
    case AT_MOST: return a <= b;
    case AT_LEAST: return a >= b;
    case LESS: return a < b;
    case GREATER: return a > b;
    case ADD: return __builtin_add_overflow(a, b, &result) ? saturated(a > 0) : result;
    case SUBTRACT: return __builtin_sub_overflow(a, b, &result) ? saturated(b < 0) : result;
    case MULTIPLY: return __builtin_mul_overflow(a, b, &result) ? saturated((a > 0) == (b > 0)) : result;
    case DIVIDE: return quotient_of(a, b);
    case REMAINDER: return remainder_of(a, b);
    case MIN: return a < b ? a : b;
    case MAX: return a > b ? a : b;
    case CEIL_DIV: return quotient_of(a, b) + (remainder_of(a, b) != 0 && (a > 0) == (b > 0));
    case SELECT: return a ? b : c;
    case WITHIN: return b <= a && a <= c;
  }  // clang-format on
  return result;
}

void fk_program_run(const fk_program* program, fk_stage stage, int64_t* slots) {
  const fk_operation* operation = program->operations[stage];
  for (size_t left = program->operation_count[stage]; left; left--, operation++) {
    slots[operation->result] = evaluate(operation->code, slots[operation->a], slots[operation->b], slots[operation->c]);
  }
}

void fk_program_plan(const fk_program* program, const fk_facts* facts, int64_t* slots) {
  memset(slots, 0, program->slot_count * sizeof *slots);
  memcpy(slots, facts->value, sizeof facts->value);
  for (size_t i = 0; i < program->constant_count; i++) slots[program->constants[i].slot] = program->constants[i].value;
  fk_program_run(program, FK_AT_PLAN, slots);
}

void fk_program_free(fk_program* program) {
  free(program->constants);
  for (int stage = 0; stage < FK_STAGE_COUNT; stage++) free(program->operations[stage]);
}

// ---- Compiling

void fk_scope_begin(fk_scope* scope, fk_program* program) {
  *program = (fk_program){.slot_count = FK_FACT_COUNT};
  *scope = (fk_scope){.program = program};
  memset(scope->stage_of + FK_PLAN_FACT_COUNT, FK_AT_RUN, FK_FACT_COUNT - FK_PLAN_FACT_COUNT);
}

void fk_scope_end(fk_scope* scope) { free(scope->bindings); }

fk_status fk_scope_new_slot(fk_scope* scope, fk_stage stage, fk_slot* slot) {
  if (scope->program->slot_count == FK_MAX_SLOTS) return FK_FAIL(FK_INVALID, "more than %d values", FK_MAX_SLOTS);
  *slot = (fk_slot)scope->program->slot_count++;
  scope->stage_of[*slot] = (uint8_t)stage;
  return FK_OK;
}

fk_status fk_scope_constant(fk_scope* scope, int64_t value, fk_slot* slot) {
  fk_program* program = scope->program;
  for (size_t i = 0; i < program->constant_count; i++) {
    *slot = program->constants[i].slot;
    if (program->constants[i].value == value) return FK_OK;
  }
  FK_TRY(fk_scope_new_slot(scope, FK_AT_PLAN, slot));
  fk_constant* constant = FK_PUSH(program->constants, program->constant_count);
  if (!constant) return FK_NO_MEMORY();
  *constant = (fk_constant){*slot, value};
  return FK_OK;
}

static bool find_name(fk_scope* scope, fk_text name, fk_slot* slot) {
  const size_t length = (size_t)fk_text_length(name);
  for (size_t i = 0; i < scope->binding_count; i++) {
    const fk_binding* binding = &scope->bindings[i];
    *slot = binding->slot;
    if ((size_t)fk_text_length(binding->name) == length && !memcmp(binding->name.at, name.at, length)) return true;
  }
  const int fact = fk_fact_find(name.at, length);
  if (fact < 0) return false;
  if (fact < FK_PLAN_FACT_COUNT) scope->program->named_facts |= UINT64_C(1) << fact;
  *slot = (fk_slot)fact;
  return true;
}

fk_status fk_scope_bind(fk_scope* scope, fk_text name, fk_slot slot) {
  fk_slot known = 0;
  if (!fk_text_length(name) || fk_is_digit(*name.at)) return FK_FAIL(FK_INVALID, "a name is missing");
  if (find_name(scope, name, &known)) {
    return FK_FAIL(FK_INVALID, "'%.*s' is already defined", FK_TEXT_ARGUMENTS(name));
  }
  if (scope->binding_count == FK_MAX_SLOTS) return FK_FAIL(FK_INVALID, "more than %d names", FK_MAX_SLOTS);
  fk_binding* binding = FK_PUSH(scope->bindings, scope->binding_count);
  if (!binding) return FK_NO_MEMORY();
  *binding = (fk_binding){name, slot};
  return FK_OK;
}

static fk_status emit(fk_scope* scope, operation_code code, const fk_slot operands[3], fk_slot* slot) {
  const fk_stage stage = scope->stage_of[operands[0]] | scope->stage_of[operands[1]] | scope->stage_of[operands[2]];
  for (size_t i = 0; i < scope->program->operation_count[stage]; i++) {  // a value that recurs is computed once
    const fk_operation* same = &scope->program->operations[stage][i];
    *slot = same->result;
    if (same->a == operands[0] && same->b == operands[1] && same->c == operands[2] && same->code == code) return FK_OK;
  }
  FK_TRY(fk_scope_new_slot(scope, stage, slot));
  fk_operation* operation = FK_PUSH(scope->program->operations[stage], scope->program->operation_count[stage]);
  if (!operation) return FK_NO_MEMORY();
  *operation = (fk_operation){(uint16_t)code, *slot, operands[0], operands[1], operands[2]};
  return FK_OK;
}

static fk_status parse_number(fk_scope* scope, fk_text word, fk_slot* slot) {
  int64_t value = 0;
  if (!fk_text_integer(word, &value))
    return FK_FAIL(FK_INVALID, "'%.*s' is not a 64-bit integer", FK_TEXT_ARGUMENTS(word));
  return fk_scope_constant(scope, value, slot);
}

static fk_status parse_binary(fk_scope* scope, fk_text* text, int precedence, int depth, fk_slot* slot);

static fk_status parse_call(fk_scope* scope, fk_text* text, fk_text name, int depth, fk_slot* slot) {
  for (size_t i = 0; i < FK_COUNT(functions); i++) {
    if (!fk_text_is(name, functions[i].name)) continue;
    fk_slot operands[3] = {0};
    for (int j = 0; j < functions[i].arity; j++) {
      FK_TRY(parse_binary(scope, text, 1, depth + 1, &operands[j]));
      if (!fk_text_take(text, j + 1 < functions[i].arity ? "," : ")")) {
        return FK_FAIL(FK_INVALID, "%s takes %d arguments", functions[i].name, functions[i].arity);
      }
    }
    return emit(scope, functions[i].code, operands, slot);
  }
  return FK_FAIL(FK_INVALID, "unknown function '%.*s'", FK_TEXT_ARGUMENTS(name));
}

static fk_status parse_operand(fk_scope* scope, fk_text* text, int depth, fk_slot* slot) {
  if (depth > MAX_DEPTH) return FK_FAIL(FK_INVALID, "an expression nests deeper than %d", MAX_DEPTH);
  if (fk_text_take(text, "(")) {
    FK_TRY(parse_binary(scope, text, 1, depth + 1, slot));
    return fk_text_take(text, ")") ? FK_OK : FK_FAIL(FK_INVALID, "')' is missing");
  }
  const fk_text word = fk_text_word(text);
  int64_t value = 0;
  if (!fk_text_length(word)) return FK_FAIL(FK_INVALID, "a number or a name is missing");
  if (fk_is_digit(*word.at)) return parse_number(scope, word, slot);
  if (fk_text_take(text, "(")) return parse_call(scope, text, word, depth, slot);
  if (find_name(scope, word, slot)) return FK_OK;
  if (fk_value_find(word.at, (size_t)fk_text_length(word), &value)) return fk_scope_constant(scope, value, slot);
  return FK_FAIL(FK_INVALID, "unknown name '%.*s'", FK_TEXT_ARGUMENTS(word));
}

static fk_status parse_binary(fk_scope* scope, fk_text* text, int precedence, int depth, fk_slot* slot) {
  FK_TRY(parse_operand(scope, text, depth, slot));
  for (size_t code = 0; code < FK_COUNT(operators);) {
    if (operators[code].precedence < precedence || !fk_text_take(text, operators[code].token)) {
      code++;
      continue;
    }
    fk_slot operands[3] = {*slot};
    FK_TRY(parse_binary(scope, text, operators[code].precedence + 1, depth, &operands[1]));
    FK_TRY(emit(scope, (operation_code)code, operands, slot));
    code = 0;
  }
  return FK_OK;
}

fk_status fk_expression_parse(fk_scope* scope, fk_text* text, fk_slot* slot) {
  return parse_binary(scope, text, 1, 0, slot);
}
