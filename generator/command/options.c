// The command's flags.
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "command.h"

typedef enum { SWITCH, TEXT, COUNT, PROBLEM_FIELD, INPUT_KIND } flag_type;

typedef struct flag {
  const char *name, *alias, *value, *help;
  unsigned group;
  flag_type type;
  size_t where;  // an offset in fk_options, or a fact
} flag;

#define AT(field) offsetof(fk_options, field)
#define PROBLEM(name, field, value, help) \
  { name, NULL, value, help, FK_FLAGS_PROBLEM, PROBLEM_FIELD, FK_FACT_##field }

// clang-format off
static const flag flags[] = {
  {"--output", "-o", "PATH", "where to write", FK_FLAGS_OUTPUT, TEXT, AT(output)},
  {"--target", NULL, "T", "replaces the spec's; `native` is the attached GPU", FK_FLAGS_TARGET, TEXT, AT(target)},
  {"--force", NULL, NULL, "overwrite files that were edited since they were generated", FK_FLAGS_GENERATE, SWITCH,
   AT(force)},
  {"--jobs", "-j", "N", "compile N variants at once (default: one on each core)", FK_FLAGS_COMPILER, COUNT, AT(jobs)},
  {"--nvcc", NULL, NULL, "compile with nvcc instead of NVRTC", FK_FLAGS_COMPILER, SWITCH, AT(nvcc)},
  {"--line-info", NULL, NULL, "keep line numbers, for Nsight", FK_FLAGS_COMPILER, SWITCH, AT(line_info)},
  {"--strict", NULL, NULL, "fail if a variant is serialised, or spills over 64 bytes", FK_FLAGS_BUILD, SWITCH,
   AT(strict)},
  {"--device", NULL, "N", "the GPU's ordinal (default: 0)", FK_FLAGS_DEVICE, COUNT, AT(problem.device)},
  {"--variant", NULL, "NAME", "only this variant", FK_FLAGS_CHECK | FK_FLAGS_BENCH, TEXT, AT(problem.variant)},
  {"--case", NULL, "NAME", "only this case", FK_FLAGS_CHECK, TEXT, AT(only_case)},
  PROBLEM("--dtype", dtype, "D", "fp16 or bf16"),
  PROBLEM("--head-dim", head_dim, "N", "the head size"),
  PROBLEM("--v-head-dim", v_head_dim, "N", "V's head size (default: the same)"),
  PROBLEM("--mask", mask, "M", "none (default) or causal"),
  PROBLEM("--diagonal", diagonal, "D", "top_left (default) or bottom_right"),
  PROBLEM("--causal-offset", causal_offset, "N", "moves the diagonal"),
  PROBLEM("--batch", batch, "N", "default: 4"),
  PROBLEM("--heads", heads, "N", "default: 16"),
  PROBLEM("--kv-heads", kv_heads, "N", "default: the same"),
  PROBLEM("--q-len", q_len, "N", "default: the keys' length, or 4096"),
  PROBLEM("--kv-len", kv_len, "N", "default: the queries' length"),
  PROBLEM("--spare-sms", spare_sms, "N", "SMs to leave free"),
  PROBLEM("--workspace-limit", workspace_limit, "BYTES", "the most workspace that a variant may need"),
  {"--inputs", NULL, "KIND", "random (default), peaked, rising or falling scores", FK_FLAGS_BENCH, INPUT_KIND,
   AT(inputs)},
};
// clang-format on

static const int64_t UNSET = INT64_MIN;

static fk_status read_integer(const flag* f, const char* text, int64_t least, int64_t* value) {
  char* end = NULL;
  errno = 0;
  *value = strtoll(text, &end, 10);
  if (*text && !*end && !errno && *value >= least) return FK_OK;
  return FK_FAIL(FK_INVALID, "%s is '%s'; it must be a whole number%s", f->name, text, least ? "" : ", 0 or more");
}

static fk_status read_value(const flag* f, const char* text, fk_options* options) {
  void* where = (char*)options + f->where;
  bool known = true;
  if (f->type == TEXT) {
    *(const char**)where = text;
    known = *text;
  } else if (f->type == COUNT) {
    return read_integer(f, text, 0, where);
  } else if (f->type == INPUT_KIND) {
    known = fk_input_kind_find(text, where);
  } else if (fk_value_name((int)f->where, 1)) {
    known = fk_value_find((int)f->where, text, strlen(text), fk_problem_field(&options->problem, (int)f->where));
  } else {
    const int64_t least = f->where == FK_FACT_causal_offset ? UNSET + 1 : 0;
    return read_integer(f, text, least, fk_problem_field(&options->problem, (int)f->where));
  }
  return known ? FK_OK : FK_FAIL(FK_INVALID, "%s is '%s'; it takes: %s", f->name, text, f->help);
}

// A value may be attached, as in --jobs=4 and -j4.
static const flag* find_flag(const char* argument, unsigned groups, const char** attached) {
  const size_t length = strcspn(argument, "=");
  for (const flag* f = flags; f < flags + FK_COUNT(flags); f++) {
    if (!(f->group & groups)) continue;
    if (strlen(f->name) == length && strncmp(f->name, argument, length) == 0) {
      *attached = argument[length] ? argument + length + 1 : NULL;
      return f;
    }
    if (f->alias && strncmp(f->alias, argument, 2) == 0) {
      *attached = argument[2] ? argument + 2 : NULL;
      return f;
    }
  }
  return NULL;
}

fk_status fk_options_parse(int count, char** arguments, unsigned groups, fk_options* options) {
  *options = (fk_options){.problem = {sizeof(fk_problem), .batch = 4, .heads = 16, .q_len = UNSET, .kv_len = UNSET}};
  for (int i = 0; i < count; i++) {
    if (arguments[i][0] != '-') {
      if (options->input) return FK_FAIL(FK_INVALID, "one input is taken, but '%s' is a second", arguments[i]);
      options->input = arguments[i];
      continue;
    }
    const char* value = NULL;
    const flag* f = find_flag(arguments[i], groups, &value);
    if (!f) return FK_FAIL(FK_INVALID, "this command has no flag '%s'; --help lists those that it has", arguments[i]);
    if (f->type == SWITCH && value) return FK_FAIL(FK_INVALID, "%s takes no value", f->name);
    if (f->type == SWITCH) {
      *(bool*)((char*)options + f->where) = true;
      continue;
    }
    if (!value && ++i == count) return FK_FAIL(FK_INVALID, "%s needs a value", f->name);
    FK_TRY(read_value(f, value ? value : arguments[i], options));
  }
  return FK_OK;
}

void fk_options_print(unsigned groups) {
  for (const flag* f = flags; f < flags + FK_COUNT(flags); f++) {
    char usage[64];
    snprintf(usage, sizeof usage, "%s%s%s %s", f->alias ? f->alias : "", f->alias ? ", " : "", f->name,
             f->value ? f->value : "");
    if (f->group & groups) printf("  %-24s %s\n", usage, f->help);
  }
  if (groups) printf("\n");
}

fk_status fk_options_problem(const fk_options* options, fk_problem* problem) {
  fk_problem given = options->problem;
  if (!given.dtype || !given.head_dim) return FK_FAIL(FK_INVALID, "--dtype and --head-dim are required");
  if (given.q_len == UNSET) given.q_len = given.kv_len == UNSET ? 4096 : given.kv_len;
  if (given.kv_len == UNSET) given.kv_len = given.q_len;
  return fk_problem_read(&given, problem);
}

void fk_print_problem(const fk_problem* p) {
  printf("%s, head size %" PRId64 "/%" PRId64 ", mask %s, batch %" PRId64 ", %" PRId64 " queries, %" PRId64
         " keys, heads %" PRId64 "/%" PRId64 "\n",
         fk_value_name(FK_FACT_dtype, p->dtype), p->head_dim, p->v_head_dim, fk_value_name(FK_FACT_mask, p->mask),
         p->batch, p->q_len, p->kv_len, p->heads, p->kv_heads);
}
