// Compiles with nvcc, in a temporary folder. No shell is involved.
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "command.h"
#include "write.h"

// Runs a program, and reads what it printed.
static fk_status run(const char* const* arguments, const char* folder, fk_bytes* output) {
  char log[FK_PATH_BYTES];
  FK_TRY(fk_path(log, "%s/nvcc.log", folder));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log, O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error = posix_spawnp(&child, arguments[0], &actions, NULL, (char* const*)arguments, environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error)
    return FK_FAIL(FK_UNAVAILABLE, "cannot run nvcc: %s; put it on PATH, or leave out --nvcc", strerror(error));
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  FK_TRY(fk_file_read(log, FK_MAX_FILE_MIB, output));
  return status ? FK_FAIL(FK_COMPILE_FAILED, "nvcc failed") : FK_OK;
}

static fk_status read_version(const fk_compiler* self, const char* folder, fk_compilation* c) {
  fk_bytes output = {0};
  const fk_status status = run((const char*[]){self->path, "--version", NULL}, folder, &output);
  const char* release = output.data ? strstr(output.data, "release ") : NULL;
  const char* version = release ? release + strlen("release ") : "";
  snprintf(c->compiler, sizeof c->compiler, "nvcc %.*s", (int)strspn(version, "0123456789."), version);
  fk_bytes_free(&output);
  return status;
}

static fk_status compile_in(const fk_compiler* self, const char* folder, fk_compilation* c) {
  char source[FK_PATH_BYTES], cubin[FK_PATH_BYTES], target[FK_PATH_BYTES];
  FK_TRY(read_version(self, folder, c));
  FK_TRY(fk_write_files(folder, c->files));
  FK_TRY(fk_path(source, "%s/%s", folder, c->source));
  FK_TRY(fk_path(cubin, "%s.cubin", source));
  FK_TRY(fk_path(target, "-arch=%s", c->descriptor->target));
  const bool portable = fk_is_portable(c->descriptor->target);
  const char* line_info = c->toolchain->line_info ? "-lineinfo" : NULL;
  FK_TRY(run((const char*[]){self->path, portable ? "-ptx" : "-cubin", target, "-std=c++17", "-Xptxas=-v", "-o", cubin,
                             source, line_info, NULL},
             folder, &c->log));
  FK_TRY(fk_file_read(cubin, FK_MAX_FILE_MIB, &c->code));
  c->code.size += portable;  // the driver reads PTX up to its NUL
  return FK_OK;
}

static fk_status compile(const fk_compiler* self, fk_compilation* c) {
  const char* temporary = fk_environment("TMPDIR");
  char folder[FK_PATH_BYTES];
  FK_TRY(fk_path(folder, "%s/flashkiln-XXXXXX", temporary ? temporary : "/tmp"));
  if (!mkdtemp(folder)) return FK_FAIL(FK_IO_FAILED, "cannot make the folder %s: %s", folder, strerror(errno));
  const fk_status status = compile_in(self, folder, c);
  fk_remove_tree(folder);
  return status;
}

fk_status fk_nvcc_find(const fk_toolchain* toolchain, const fk_descriptor* descriptor, fk_compiler* compiler) {
  (void)toolchain, (void)descriptor;
  if (fk_emulating()) return FK_FAIL(FK_INVALID, "--nvcc makes cubins, which FLASHKILN_EMULATE cannot run");
  *compiler = (fk_compiler){.compile = compile, .path = "nvcc", .code_kind = FK_SECTION_CUBIN};
  return FK_OK;
}
