// Loop-free integer expressions over facts, compiled to straight-line programs.
//
// Every fact, constant and result has a slot; the first slots are the facts. Sums and products saturate, and
// division by 0 gives 0, so evaluation cannot fail.
#pragma once

#include "problem.h"

enum { FK_MAX_SLOTS = 1280 };

typedef uint16_t fk_slot;

// The time at which a value becomes known: when planning, or at each run. An operation is evaluated as soon as all its
// inputs are known.
typedef enum fk_stage { FK_AT_PLAN, FK_AT_RUN, FK_STAGE_COUNT } fk_stage;

typedef struct fk_operation {
  uint16_t code;
  fk_slot result, a, b, c;
} fk_operation;

typedef struct fk_constant {
  fk_slot slot;
  int64_t value;
} fk_constant;

typedef struct fk_program {
  size_t slot_count;
  fk_constant* constants;
  size_t constant_count;
  fk_operation* operations[FK_STAGE_COUNT];
  size_t operation_count[FK_STAGE_COUNT];
  uint64_t named_facts;  // the bit set of the plan-time facts that the descriptor names
} fk_program;

typedef struct fk_binding {
  fk_text name;
  fk_slot slot;
} fk_binding;

// The state of a program that is being compiled.
typedef struct fk_scope {
  fk_program* program;
  uint8_t stage_of[FK_MAX_SLOTS];
  fk_binding* bindings;
  size_t binding_count;
} fk_scope;

void fk_scope_begin(fk_scope* scope, fk_program* program);
void fk_scope_end(fk_scope* scope);
fk_status fk_scope_new_slot(fk_scope* scope, fk_stage stage, fk_slot* slot);
fk_status fk_scope_constant(fk_scope* scope, int64_t value, fk_slot* slot);
fk_status fk_scope_bind(fk_scope* scope, fk_text name, fk_slot slot);

// Compiles the expression at the start of the text.
fk_status fk_expression_parse(fk_scope* scope, fk_text* text, fk_slot* slot);

// Fills `slots`, an array of program->slot_count, with every value that is known at plan time.
void fk_program_plan(const fk_program* program, const fk_facts* facts, int64_t* slots);
void fk_program_run(const fk_program* program, fk_stage stage, int64_t* slots);
void fk_program_free(fk_program* program);
