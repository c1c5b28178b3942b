// The flashkiln command. Exit status 0 is success, 2 is bad input, and 1 is any other failure.
#include <stdio.h>
#include <string.h>

#include "command.h"
#include "resources.h"

typedef enum { NO_INPUT, OPTIONAL_INPUT, NEEDS_INPUT } input_rule;

typedef struct subcommand {
  const char *name, *arguments, *summary, *example;
  fk_status (*run)(const fk_options*);
  input_rule input;
  unsigned flags;
} subcommand;

// clang-format off
static const subcommand subcommands[] = {
  {"generate", "SPEC -o DIR", "write a spec's kernels as CUDA source, with their headers and launch descriptors",
   "specs/demo.lua -o kernels", fk_command_generate, NEEDS_INPUT,
   FK_FLAGS_OUTPUT | FK_FLAGS_TARGET | FK_FLAGS_GENERATE},
  {"build", "SPEC|DIR -o FILE.fkb", "compile a spec, or a generated folder with its edits, into a bundle",
   "specs/hopper.lua -o hopper.fkb", fk_command_build, NEEDS_INPUT,
   FK_FLAGS_OUTPUT | FK_FLAGS_TARGET | FK_FLAGS_COMPILER | FK_FLAGS_BUILD},
  {"inspect", "FILE.fkb", "list a bundle's variants with their registers, shared memory and spills",
   "hopper.fkb", fk_command_inspect, NEEDS_INPUT, 0},
  {"targets", "", "list the known GPUs, their features, and how far each was verified",
   "", fk_command_targets, NO_INPUT, 0},
  {"explain", "[SPEC|DIR|FILE.fkb]", "say which variant a problem gets, and why not the others",
   "--target sm_90a --dtype bf16 --head-dim 64 --mask causal --q-len 1024", fk_command_explain, OPTIONAL_INPUT,
   FK_FLAGS_TARGET | FK_FLAGS_PROBLEM},
  {"check", "SPEC|DIR|FILE.fkb", "run each variant against the FP64 reference, on a GPU or in the emulator",
   "specs/demo.lua", fk_command_check, NEEDS_INPUT,
   FK_FLAGS_TARGET | FK_FLAGS_COMPILER | FK_FLAGS_DEVICE | FK_FLAGS_CHECK},
  {"bench", "[SPEC|DIR|FILE.fkb]", "time a problem on each variant that fits it",
   "--dtype bf16 --head-dim 128 --mask causal --q-len 8192", fk_command_bench, OPTIONAL_INPUT,
   FK_FLAGS_TARGET | FK_FLAGS_COMPILER | FK_FLAGS_DEVICE | FK_FLAGS_PROBLEM | FK_FLAGS_BENCH},
};
// clang-format on

static void print_overview(FILE* to) {
  fprintf(to, "usage: flashkiln COMMAND [ARGUMENTS]\n\n");
  for (size_t i = 0; i < FK_COUNT(subcommands); i++) {
    fprintf(to, "  %-9s %s\n", subcommands[i].name, subcommands[i].summary);
  }
  fprintf(to, "\n`flashkiln COMMAND --help` lists a command's flags.\n");
}

static bool asks_for_help(const char* argument) { return !strcmp(argument, "--help") || !strcmp(argument, "-h"); }

static fk_status run(const subcommand* command, int count, char** arguments) {
  for (int i = 0; i < count; i++) {
    if (!asks_for_help(arguments[i])) continue;
    printf("usage: flashkiln %s %s\n\n%s\n\n", command->name, command->arguments, command->summary);
    fk_options_print(command->flags);
    printf("example: flashkiln %s %s\n", command->name, command->example);
    return FK_OK;
  }
  fk_options options;
  FK_TRY(fk_options_parse(count, arguments, command->flags, &options));
  const bool lacks_output = (command->flags & FK_FLAGS_OUTPUT) && !options.output;
  if (lacks_output || command->input == (options.input ? NO_INPUT : NEEDS_INPUT)) {
    return FK_FAIL(FK_INVALID, "usage: flashkiln %s %s", command->name, command->arguments);
  }
  FK_TRY(fk_resource_overrides(NULL, &options.overrides));
  // Kernels that are to run take their source from FLASHKILN_TARGET, as `native` does.
  if ((command->flags & FK_FLAGS_DEVICE) && !options.target && fk_environment("FLASHKILN_TARGET"))
    options.target = "native";
  return command->run(&options);
}

static fk_status dispatch(int count, char** arguments) {
  if (asks_for_help(arguments[0]) || !strcmp(arguments[0], "help")) return print_overview(stdout), FK_OK;
  if (!strcmp(arguments[0], "--version")) return printf("flashkiln %s\n", fk_version()), FK_OK;
  for (size_t i = 0; i < FK_COUNT(subcommands); i++) {
    if (!strcmp(arguments[0], subcommands[i].name)) return run(&subcommands[i], count - 1, arguments + 1);
  }
  return FK_FAIL(FK_INVALID, "unknown command '%s'; `flashkiln --help` lists them", arguments[0]);
}

int main(int count, char** arguments) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  if (count < 2) return print_overview(stderr), 2;
  fk_status status = dispatch(count - 1, arguments + 1);
  if (!status && (fflush(stdout) || ferror(stdout))) status = FK_FAIL(FK_IO_FAILED, "cannot write to standard output");
  if (!status) return 0;
  fprintf(stderr, "flashkiln: %s\n", fk_last_error());
  return status == FK_INVALID || status == FK_UNSUPPORTED ? 2 : 1;
}
