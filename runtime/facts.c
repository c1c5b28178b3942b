// Names the facts and their values, and converts between a problem and its facts.
#include "facts.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "names.h"

// These names are indexed by the public enums. An empty name marks an unused value.
static const char* const passes[] = {"forward", "backward", "decode", "append", "merge", "prepare_mask", NULL};
#define DTYPES "fp16", "bf16", "fp32", "e4m3", "e5m2", "mxfp8", "nvfp4", "int8", "int4", NULL
static const char* const dtypes[] = {"", DTYPES};
static const char* const other_dtypes[] = {"same", DTYPES};
static const char* const masks[] = {"none", "causal", "window", "custom", "custom_causal", NULL};
static const char* const diagonals[] = {"top_left", "bottom_right", NULL};

typedef enum { SIZE, OPTION, SIGNED_OPTION, SWITCH } fact_kind;

// clang-format off
static const struct {
  const char* name;
  fact_kind kind;
  const char* const* values;
} facts[FK_FACT_COUNT] = {
#define X(field, kind, names) {#field, kind, names},
  FK_PROBLEM_FACTS(X)
#undef X
#define X(field) {.name = "device." #field},
  FK_DEVICE_FACTS(X)
#undef X
  {.name = "few_queries"},
  {.name = "exact_sizes"},
#define X(field) {.name = "args." #field},
  FK_RUN_FACTS(X)
#undef X
#define X(tensor) {.name = "args." #tensor ".data"}, {.name = "args." #tensor ".batch_stride"}, \
                  {.name = "args." #tensor ".token_stride"}, {.name = "args." #tensor ".head_stride"},
  FK_TENSORS(X)
#undef X
};
// clang-format on

static bool spells(const char* word, const char* name, size_t length) {
  return length > 0 && word[0] == name[0] && strncmp(word, name, length) == 0 && word[length] == '\0';
}

int64_t* fk_problem_field(fk_problem* problem, int fact) {
#define X(field, kind, names) &problem->field,
  int64_t* const fields[] = {FK_PROBLEM_FACTS(X)};
#undef X
  return fact >= 0 && (size_t)fact < FK_COUNT(fields) ? fields[fact] : NULL;
}

const char* fk_fact_name(int fact) { return facts[fact].name; }

int fk_fact_find(const char* name, size_t length) {
  for (int fact = 0; fact < FK_FACT_COUNT; fact++) {
    if (spells(facts[fact].name, name, length)) return fact;
  }
  return -1;
}

const char* fk_value_name(int fact, int64_t value) {
  for (int64_t i = 0; facts[fact].values && facts[fact].values[i]; i++) {
    if (i == value && *facts[fact].values[i]) return facts[fact].values[i];
  }
  return NULL;
}

bool fk_value_find(const char* name, size_t length, int64_t* value) {
  for (int owner = 0; owner < FK_PLAN_FACT_COUNT; owner++) {
    if (!facts[owner].values) continue;
    for (*value = 0; facts[owner].values[*value]; ++*value) {
      if (spells(facts[owner].values[*value], name, length)) return true;
    }
  }
  return false;
}

fk_status fk_value_read(int fact, fk_text text, int64_t* value) {
  if (!facts[fact].values) {
    if (fk_text_integer(text, value)) return FK_OK;
    return FK_FAIL(FK_INVALID, "%s is '%.*s'; it must be a whole number, in plain digits", facts[fact].name,
                   FK_TEXT_ARGUMENTS(text));
  }
  fk_names names = {facts[fact].name, facts[fact].values, 0, 0};
  while (names.items[names.count]) names.count++;
  size_t index = 0;
  FK_TRY(fk_name_find(&names, text, &index));
  *value = (int64_t)index;
  return FK_OK;
}

const char* fk_value_text(int fact, int64_t value, char text[24]) {
  const char* name = fk_value_name(fact, value);
  if (name) return name;
  snprintf(text, 24, "%" PRId64, value);
  return text;
}

fk_status fk_value_check(int fact, int64_t* field) {
  if (facts[fact].kind == SWITCH) *field = *field != 0;
  const int64_t value = *field;
  if (facts[fact].values && !fk_value_name(fact, value)) {
    return FK_FAIL(FK_INVALID, "%s is %" PRId64 ", which is none of its values in flashkiln.h", facts[fact].name,
                   value);
  }
  if (value < 0 && facts[fact].kind != SIGNED_OPTION) {
    return FK_FAIL(FK_INVALID, "%s is %" PRId64 "; it must not be negative", facts[fact].name, value);
  }
  return FK_OK;
}

fk_facts fk_facts_of(const fk_problem* problem, const fk_device* device) {
  fk_facts known = {.variant = problem->variant && *problem->variant ? problem->variant : NULL};
#define X(field, kind, names) known.value[FK_FACT_##field] = problem->field;
  FK_PROBLEM_FACTS(X)
#undef X
#define X(field) known.value[FK_FACT_device_##field] = device->field;
  FK_DEVICE_FACTS(X)
#undef X
  known.value[FK_FACT_exact_sizes] = problem->exact_sizes != 0;
  for (int fact = 0; fact < FK_PLAN_FACT_COUNT; fact++) {
    if (facts[fact].kind != SIZE && known.value[fact]) known.options |= UINT64_C(1) << fact;
  }
  return known;
}

fk_problem fk_problem_of(const fk_facts* known) {
  fk_problem problem = {.size = sizeof problem, .variant = known->variant};
#define X(field, kind, names) problem.field = known->value[FK_FACT_##field];
  FK_PROBLEM_FACTS(X)
#undef X
  return problem;
}
