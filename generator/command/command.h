// The subcommands of the flashkiln command, and the code that they share.
#pragma once

#include "build.h"
#include "inputs.h"
#include "output.h"
#include "race.h"

typedef struct fk_options {
  const char* input;  // the one positional argument, or NULL
  const char *output, *target, *overrides, *only_case, *tuning, *problems, *name;
  int64_t jobs, budget, timeout, least_gain;
  bool nvcc, line_info, force, strict, candidates, exhaustive, fresh, quick, json, standalone;
  fk_problem problem;
  uint64_t given_facts;  // the bit set of the problem's facts that a flag set
  fk_input_kind inputs;
} fk_options;

// Groups of flags, of which each subcommand takes some.
enum {
  FK_FLAGS_OUTPUT = 1,
  FK_FLAGS_TARGET = 2,
  FK_FLAGS_COMPILER = 4,
  FK_FLAGS_PROBLEM = 8,
  FK_FLAGS_DEVICE = 16,
  FK_FLAGS_FORCE = 32,
  FK_FLAGS_BUILD = 64,
  FK_FLAGS_CHECK = 128,
  FK_FLAGS_BENCH = 256,
  FK_FLAGS_TUNE = 512,
  FK_FLAGS_TUNING = 1024,
  FK_FLAGS_CANDIDATES = 2048,
  FK_FLAGS_JSON = 4096,
  FK_FLAGS_STANDALONE = 8192,
};

// Reads the arguments that follow the subcommand's name.
fk_status fk_options_parse(int count, char** arguments, unsigned groups, fk_options* options);
void fk_options_print(unsigned groups);

// Gives the problem that the flags describe, with defaults for the sizes that they leave out.
fk_status fk_options_problem(const fk_options* options, fk_problem* problem);

fk_status fk_command_generate(const fk_options* options);
fk_status fk_command_build(const fk_options* options);
fk_status fk_command_inspect(const fk_options* options);
fk_status fk_command_targets(const fk_options* options);
fk_status fk_command_explain(const fk_options* options);
fk_status fk_command_check(const fk_options* options);
fk_status fk_command_bench(const fk_options* options);
fk_status fk_command_tune(const fk_options* options);
fk_status fk_command_draft(const fk_options* options);
fk_status fk_command_templates(const fk_options* options);
fk_status fk_command_cache(const fk_options* options);
fk_status fk_command_doctor(const fk_options* options);

// ---- The input

typedef enum fk_input_type {
  FK_NO_INPUT,
  FK_SPEC_INPUT,
  FK_FOLDER_INPUT,
  FK_BUNDLE_INPUT,
  FK_TABLE_INPUT
} fk_input_type;

fk_input_type fk_input_type_of(const fk_options* options);

// Generates the variants of a spec or a table, or reads a generated folder, and prints what was skipped. Without an
// input, it generates what the JIT would for `facts`. The caller frees the sources whatever the result.
fk_status fk_input_sources(const fk_options* options, const fk_facts* facts, fk_sources* sources);

// The emulator cannot run cubins, so under it this generates a bundle's variants again from their names. It leaves
// `sources` empty if there is no need.
fk_status fk_input_regenerate(const fk_options* options, const fk_variants* variants, fk_sources* sources);

// Compiles the sources into a bundle. With `to_run` the code is for this machine, so it uses the disk cache and suits
// the driver. `order` may be NULL; only its `rank`, `user` and `deadline` are read.
fk_status fk_input_compile(const fk_options* options, const fk_sources* sources, bool to_run,
                           const fk_build_options* order, fk_bytes* bundle);

// Loads the input's variants, compiling them if need be, into a new runtime, which the caller destroys.
fk_status fk_input_load(const fk_options* options, const fk_facts* facts, fk_runtime** runtime);

// ---- The terminal

// Draws a bar on standard error, if that is a terminal. It must be cleared before anything else is printed.
void fk_progress_show(double fraction, const char* format, ...) FK_PRINTF(2);
void fk_progress_clear(void);

// Prints a bar chart of the fastest entrants and the default. The race must have been through fk_race_judge.
void fk_print_chart(const fk_race* race, const fk_entrant* winner, double flops);

// Returns whether FLASHKILN_LOG is on.
bool fk_logs(void);

// ---- The rest

fk_status fk_nvcc_find(const fk_toolchain* toolchain, const fk_descriptor* descriptor, fk_compiler* compiler);

// Prints the table's warning, if it has one.
void fk_warn_of(const fk_table* table);

// A target record, as in specs/targets/.
typedef struct fk_target {
  char name[FK_NAME_BYTES], gpus[FK_NAME_BYTES], feature_list[FK_NAME_BYTES], evidence[FK_NAME_BYTES];
  fk_device device;  // the facts of a typical GPU of this target
  int64_t flops_per_cycle, geforce_flops_per_cycle;
} fk_target;

fk_status fk_target_find(const fk_options* options, const char* name, fk_target* target);

// Returns the peak FLOPs in a cycle of one SM of this particular card, for FP16 MMA with FP32 accumulators.
int64_t fk_flops_per_cycle(const fk_target* target, const fk_device* device);

// Says where the cache is and how full, without ending the line.
void fk_say_cache_use(const fk_cache* cache, const fk_cache_listing* listing);

// Returns the width of a printed column that holds the variants' names.
int fk_name_width(const fk_variants* variants);
