// The flashkiln command. Exit status 0 is success, 2 is bad input, and 1 is any other failure.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "command.h"
#include "names.h"
#include "resources.h"
#include "worker.h"

typedef enum { NO_INPUT, OPTIONAL_INPUT, NEEDS_INPUT } input_rule;

typedef struct subcommand {
  const char *name, *arguments, *summary, *example;
  fk_status (*run)(const fk_options*);
  input_rule input;
  unsigned flags;
} subcommand;

// clang-format off
static const subcommand subcommands[] = {
  {"doctor", "[--json]", "try the driver, each GPU, NVRTC and the cache, and say what to do about each problem",
   "", fk_command_doctor, NO_INPUT, FK_FLAGS_JSON},
  {"generate", "SPEC -o DIR", "write a spec's kernels as CUDA source, with their headers and launch descriptors",
   "specs/demo.lua -o kernels", fk_command_generate, NEEDS_INPUT,
   FK_FLAGS_OUTPUT | FK_FLAGS_TARGET | FK_FLAGS_FORCE | FK_FLAGS_TUNING | FK_FLAGS_CANDIDATES | FK_FLAGS_STANDALONE},
  {"build", "SPEC|DIR|FILE.tsv -o FILE.fkb", "compile a spec, a generated folder or a table's variants into a bundle",
   "specs/hopper.lua -o hopper.fkb", fk_command_build, NEEDS_INPUT,
   FK_FLAGS_OUTPUT | FK_FLAGS_TARGET | FK_FLAGS_COMPILER | FK_FLAGS_BUILD | FK_FLAGS_TUNING | FK_FLAGS_CANDIDATES |
   FK_FLAGS_JSON},
  {"inspect", "FILE.fkb", "list a bundle's variants with their registers, shared memory and spills",
   "hopper.fkb", fk_command_inspect, NEEDS_INPUT, FK_FLAGS_JSON},
  {"explain", "[INPUT]", "say which variant a problem gets, and why not the others",
   "--target sm_90a --dtype bf16 --head-dim 64 --mask causal --q-len 1024", fk_command_explain, OPTIONAL_INPUT,
   FK_FLAGS_TARGET | FK_FLAGS_PROBLEM | FK_FLAGS_TUNING | FK_FLAGS_JSON},
  {"check", "INPUT", "run each variant against the FP64 reference, on a GPU or in the emulator",
   "specs/demo.lua", fk_command_check, NEEDS_INPUT,
   FK_FLAGS_TARGET | FK_FLAGS_COMPILER | FK_FLAGS_DEVICE | FK_FLAGS_CHECK | FK_FLAGS_TUNING | FK_FLAGS_JSON},
  {"bench", "[INPUT]", "time a problem on each variant that fits it",
   "--dtype bf16 --head-dim 128 --mask causal --q-len 8192", fk_command_bench, OPTIONAL_INPUT,
   FK_FLAGS_TARGET | FK_FLAGS_COMPILER | FK_FLAGS_DEVICE | FK_FLAGS_PROBLEM | FK_FLAGS_BENCH | FK_FLAGS_TUNING |
   FK_FLAGS_JSON},
  {"tune", "[INPUT] [-o FILE.tsv]", "search for each problem's fastest variant, and write a tuning table",
   "--dtype bf16 --head-dim 128 --mask causal --batch 2 --q-len 3000", fk_command_tune, OPTIONAL_INPUT,
   FK_FLAGS_OUTPUT | FK_FLAGS_TARGET | FK_FLAGS_COMPILER | FK_FLAGS_DEVICE | FK_FLAGS_PROBLEM | FK_FLAGS_TUNE |
   FK_FLAGS_JSON},
  {"targets", "[RECORD.lua]", "list the known GPUs or your own, their features, and how far each was verified",
   "", fk_command_targets, OPTIONAL_INPUT, FK_FLAGS_JSON},
  {"draft", "[-o RECORD.lua]", "draft a target record for the attached GPU",
   "-o my_gpu.lua", fk_command_draft, NO_INPUT, FK_FLAGS_OUTPUT | FK_FLAGS_FORCE | FK_FLAGS_DEVICE},
  {"templates", "-o DIR", "write the built-in templates and records, to be edited for FLASHKILN_OVERRIDES",
   "-o mine", fk_command_templates, NO_INPUT, FK_FLAGS_OUTPUT | FK_FLAGS_FORCE},
  {"cache", "[list|clear]", "list or clear the compiled kernels and measurements on disk",
   "clear", fk_command_cache, OPTIONAL_INPUT, FK_FLAGS_JSON},
};
// clang-format on

static void print_overview(FILE* to) {
  fprintf(to, "usage: flashkiln COMMAND [ARGUMENTS]\n\n");
  for (size_t i = 0; i < FK_COUNT(subcommands); i++) {
    fprintf(to, "  %-9s %s\n", subcommands[i].name, subcommands[i].summary);
  }
  fprintf(to,
          "\nAn INPUT is a spec, a generated folder, a bundle or a table.\n`flashkiln COMMAND --help` lists a "
          "command's flags, with an example; `flashkiln --version` gives the version.\n");
}

static bool asks_for_help(const char* argument) { return !strcmp(argument, "--help") || !strcmp(argument, "-h"); }

static fk_status run(const subcommand* command, int count, char** arguments) {
  for (int i = 0; i < count; i++) {
    if (!asks_for_help(arguments[i])) continue;
    printf("usage: flashkiln %s %s\n\n%s\n\n", command->name, command->arguments, command->summary);
    fk_options_print(command->flags);
    printf("example: flashkiln %s%s%s\n", command->name, *command->example ? " " : "", command->example);
    return FK_OK;
  }
  fk_options options;
  const fk_status parsed = fk_options_parse(count, arguments, command->flags, &options);
  if (options.json) fk_json_begin();
  FK_TRY(parsed);
  const bool lacks_output = strstr(command->arguments, "-o ") && !strstr(command->arguments, "[-o ") && !options.output;
  if (lacks_output || command->input == (options.input ? NO_INPUT : NEEDS_INPUT)) {
    return FK_FAIL(FK_INVALID, "usage: flashkiln %s %s", command->name, command->arguments);
  }
  // `templates` reads no overrides, and is how a user mends a folder that is refused.
  if (command->run != fk_command_templates) FK_TRY(fk_resource_overrides(NULL, &options.overrides));
  // Kernels that are to run take their source from the named target, and are compiled for the GPU that runs them.
  if (command->flags & FK_FLAGS_DEVICE) {
    if (options.target && strcasecmp(options.target, "native") != 0) setenv("FLASHKILN_TARGET", options.target, 1);
    if (fk_environment("FLASHKILN_TARGET")) options.target = "native";
  }
  return command->run(&options);
}

static fk_status dispatch(int count, char** arguments) {
  if (asks_for_help(arguments[0]) || !strcmp(arguments[0], "help")) return print_overview(stdout), FK_OK;
  if (!strcmp(arguments[0], "--version")) return printf("flashkiln %s\n", fk_version()), FK_OK;
  if (!strcmp(arguments[0], FK_WORKER_COMMAND)) return fk_worker_serve();
  const char* names[FK_COUNT(subcommands)];
  size_t index = 0;
  for (size_t i = 0; i < FK_COUNT(subcommands); i++) names[i] = subcommands[i].name;
  FK_TRY(fk_name_find(&(fk_names){"command", names, FK_COUNT(names), 0}, fk_text_of(arguments[0]), &index));
  return run(&subcommands[index], count - 1, arguments + 1);
}

int main(int count, char** arguments) {
  signal(SIGXFSZ, SIG_IGN);  // so that exceeding a file size limit is a write error, like a full disk
  setvbuf(stdout, NULL, _IOLBF, 0);
  if (count < 2) return print_overview(stderr), 2;
  fk_status status = fk_json_finish(dispatch(count - 1, arguments + 1));
  if (!status && (fflush(stdout) || ferror(stdout))) status = FK_FAIL(FK_IO_FAILED, "cannot write to standard output");
  if (!status) return 0;
  fprintf(stderr, "flashkiln: %s\n", fk_last_error());
  return status == FK_INVALID || status == FK_UNSUPPORTED ? 2 : 1;
}
