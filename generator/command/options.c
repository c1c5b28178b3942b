// Defines and parses the command's flags.
#include <stdio.h>
#include <string.h>

#include "command.h"
#include "names.h"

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
  {"--target", NULL, "T", "replaces the spec's: a name, a record's .lua file, or `native`", FK_FLAGS_TARGET, TEXT, AT(target)},
  {"--force", NULL, NULL, "overwrite files that hold your edits", FK_FLAGS_FORCE, SWITCH, AT(force)},
  {"--standalone", NULL, NULL, "write self-contained CUDA with host code, which needs no library of ours",
   FK_FLAGS_STANDALONE, SWITCH, AT(standalone)},
  {"--name", NULL, "NAME", "begins the standalone header's name and its functions' (default: attention)",
   FK_FLAGS_STANDALONE, TEXT, AT(name)},
  {"--tuning", NULL, "FILE.tsv", "one more tuning table", FK_FLAGS_TUNING, TEXT, AT(tuning)},
  {"--candidates", NULL, NULL, "add what `tune` would try, to be timed on another machine", FK_FLAGS_CANDIDATES, SWITCH,
   AT(candidates)},
  {"--problems", NULL, "FILE.tsv", "tune a table's problems, such as FLASHKILN_RECORD's", FK_FLAGS_TUNE, TEXT,
   AT(problems)},
  {"--budget", NULL, "SECONDS", "for the whole search (default: 50 for each problem)", FK_FLAGS_TUNE, COUNT, AT(budget)},
  {"--timeout", NULL, "SECONDS", "after which a candidate counts as hung (default: 20)", FK_FLAGS_TUNE, COUNT,
   AT(timeout)},
  {"--exhaustive", NULL, NULL, "time every candidate in every round", FK_FLAGS_TUNE, SWITCH, AT(exhaustive)},
  {"--least-gain", NULL, "PERCENT", "keep the default unless a candidate is this much faster", FK_FLAGS_TUNE,
   COUNT, AT(least_gain)},
  {"--fresh", NULL, NULL, "time again what earlier searches timed", FK_FLAGS_TUNE, SWITCH, AT(fresh)},
  {"--jobs", "-j", "N", "compile N variants at once (default: one on each core)", FK_FLAGS_COMPILER, COUNT, AT(jobs)},
  {"--nvcc", NULL, NULL, "compile with nvcc instead of NVRTC", FK_FLAGS_COMPILER, SWITCH, AT(nvcc)},
  {"--line-info", NULL, NULL, "keep line numbers, for Nsight", FK_FLAGS_COMPILER, SWITCH, AT(line_info)},
  {"--strict", NULL, NULL, "fail if a variant is serialised, or spills many registers", FK_FLAGS_BUILD, SWITCH,
   AT(strict)},
  {"--device", NULL, "N", "the GPU's ordinal (default: 0)", FK_FLAGS_DEVICE, COUNT, AT(problem.device)},
  {"--variant", NULL, "NAME", "only this variant", FK_FLAGS_CHECK | FK_FLAGS_BENCH, TEXT, AT(problem.variant)},
  {"--case", NULL, "NAME", "only this case", FK_FLAGS_CHECK, TEXT, AT(only_case)},
  {"--quick", NULL, NULL, "only the few cases that `tune` tries on every candidate", FK_FLAGS_CHECK, SWITCH, AT(quick)},
  PROBLEM("--pass", pass, "P", "forward (default), backward or decode"),
  PROBLEM("--dtype", dtype, "D", "fp16, bf16, e4m3, e5m2, mxfp8, nvfp4, int8 or int4"),
  PROBLEM("--k-dtype", k_dtype, "D", "K's, beside 16-bit queries (default: the dtype)"),
  PROBLEM("--v-dtype", v_dtype, "D", "V's (default: K's)"),
  PROBLEM("--precision", precision, "D", "quantise 16-bit Q and K to this"),
  PROBLEM("--v-precision", v_precision, "D", "and V (default: the same)"),
  PROBLEM("--out-dtype", out_dtype, "D", "fp32 for wide results (default: a 16-bit input's, or bf16)"),
  PROBLEM("--head-dim", head_dim, "N", "the head size"),
  PROBLEM("--v-head-dim", v_head_dim, "N", "V's head size (default: the same)"),
  PROBLEM("--mask", mask, "M", "none (default), causal, window, custom or custom_causal"),
  PROBLEM("--window-left", window_left, "N", "keys that a query sees before its position"),
  PROBLEM("--window-right", window_right, "N", "and after it"),
  PROBLEM("--diagonal", diagonal, "D", "top_left (default) or bottom_right"),
  PROBLEM("--causal-offset", causal_offset, "N", "moves the diagonal"),
  PROBLEM("--packed", packed, NULL, "uneven sequences end to end; the lengths count all their tokens"),
  PROBLEM("--soft-cap", soft_cap, NULL, "with a soft cap"),
  PROBLEM("--alibi", alibi, NULL, "with ALiBi"),
  PROBLEM("--sinks", sinks, NULL, "with learned sinks"),
  PROBLEM("--dropout", dropout, NULL, "with dropout"),
  PROBLEM("--cached", cached, NULL, "from a paged cache"),
  PROBLEM("--holes", holes, NULL, "with a validity bit for each key"),
  PROBLEM("--positions", positions, NULL, "with the keys' own positions"),
  PROBLEM("--tree", tree, NULL, "with a tree mask"),
  PROBLEM("--bias", bias, NULL, "with an additive bias"),
  PROBLEM("--fp32-bias", fp32_bias, NULL, "which is FP32"),
  PROBLEM("--latent", latent, NULL, "V is the start of K, as in MLA"),
  PROBLEM("--indices", indices, NULL, "each query of the batch has a list of --kv-len keys"),
  PROBLEM("--scaled-rows", scaled_rows, NULL, "a latent FP8 cache has scales in its rows"),
  PROBLEM("--block-sparse", block_sparse, NULL, "with a layout of kept blocks"),
  PROBLEM("--block-keys", block_keys, "N", "the keys of its blocks (default: 128)"),
  PROBLEM("--block-queries", block_queries, "N", "and their queries (default: the same)"),
  PROBLEM("--layout-heads", layout_heads, "N", "its heads (default: all)"),
  PROBLEM("--list-length", list_length, "N", "it has lists of this many blocks, instead of flags"),
  PROBLEM("--functions", functions, "ID", "with the input's mask and score functions of this id"),
  PROBLEM("--batch-invariant", batch_invariant, NULL, "the same bits whatever else is in the batch"),
  PROBLEM("--batch", batch, "N", "default: 4"),
  PROBLEM("--heads", heads, "N", "default: 16"),
  PROBLEM("--kv-heads", kv_heads, "N", "default: the same"),
  PROBLEM("--q-len", q_len, "N", "default: the keys' length, or 4096"),
  PROBLEM("--kv-len", kv_len, "N", "default: the queries' length"),
  PROBLEM("--spare-sms", spare_sms, "N", "SMs to leave free"),
  PROBLEM("--workspace-limit", workspace_limit, "BYTES", "the most workspace that a variant may need"),
  {"--inputs", NULL, "KIND", "random (default), peaked, rising or falling scores", FK_FLAGS_BENCH, INPUT_KIND,
   AT(inputs)},
  {"--json", NULL, NULL, "print one JSON object instead of text", FK_FLAGS_JSON, SWITCH, AT(json)},
};
// clang-format on

static const int64_t UNSET = INT64_MIN;

static fk_status read_integer(const flag* f, const char* text, int64_t least, int64_t* value) {
  if (fk_text_integer(fk_text_of(text), value) && *value >= least) return FK_OK;
  return FK_FAIL(FK_INVALID, "%s is '%s'; it must be a whole number%s", f->name, text, least ? "" : ", 0 or more");
}

static fk_status read_value(const flag* f, const char* text, fk_options* options) {
  void* where = (char*)options + f->where;
  bool known = true;
  if (f->type == PROBLEM_FIELD) options->given_facts |= UINT64_C(1) << f->where;
  if (f->type == TEXT) {
    *(const char**)where = text;
    known = *text;
  } else if (f->type == COUNT) {
    return read_integer(f, text, 0, where);
  } else if (f->type == INPUT_KIND) {
    known = fk_input_kind_find(text, where);
  } else if (fk_value_name((int)f->where, 1)) {
    const fk_status status =
        fk_value_read((int)f->where, fk_text_of(text), fk_problem_field(&options->problem, (int)f->where));
    return status ? FK_FAIL(status, "%s: %s", f->name, fk_last_error()) : FK_OK;
  } else {
    const int64_t least = f->where == FK_FACT_q_len || f->where == FK_FACT_kv_len ? 0 : UNSET + 1;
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

static fk_status refuse_flag(const char* argument, unsigned groups) {
  const char* items[FK_COUNT(flags)];
  fk_names names = {"flag", items, 0, 0};
  for (const flag* f = flags; f < flags + FK_COUNT(flags); f++) {
    if (f->group & groups) items[names.count++] = f->name;
  }
  size_t index = 0;
  FK_TRY(fk_name_find(&names, (fk_text){argument, argument + strcspn(argument, "=")}, &index));
  return FK_FAIL(FK_INVALID, "unknown flag '%s'; did you mean '%s'?", argument, items[index]);
}

fk_status fk_options_parse(int count, char** arguments, unsigned groups, fk_options* options) {
  *options = (fk_options){.problem = {sizeof(fk_problem), .batch = 4, .heads = 16, .q_len = UNSET, .kv_len = UNSET}};
  // --json is looked for first, so that a mistake in an earlier flag is reported in JSON too.
  for (int i = 0; i < count && groups & FK_FLAGS_JSON; i++) options->json |= strcmp(arguments[i], "--json") == 0;
  for (int i = 0; i < count; i++) {
    if (arguments[i][0] != '-') {
      if (options->input) return FK_FAIL(FK_INVALID, "one input is taken, but '%s' is a second", arguments[i]);
      options->input = arguments[i];
      continue;
    }
    const char* value = NULL;
    const flag* f = find_flag(arguments[i], groups, &value);
    if (!f) return refuse_flag(arguments[i], groups);
    if (!f->value && value) return FK_FAIL(FK_INVALID, "%s takes no value", f->name);
    if (f->type == SWITCH) {
      *(bool*)((char*)options + f->where) = true;
      continue;
    }
    if (!f->value) value = "1";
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
  printf("\n");
}

fk_status fk_options_problem(const fk_options* options, fk_problem* problem) {
  fk_problem given = options->problem;
  if (!given.dtype || !given.head_dim) return FK_FAIL(FK_INVALID, "--dtype and --head-dim are required");
  if (given.kv_len == UNSET) given.kv_len = given.q_len == UNSET || given.indices ? 4096 : given.q_len;
  if (given.q_len == UNSET) given.q_len = given.indices ? 1 : given.kv_len;
  return fk_problem_read(&given, problem);
}
