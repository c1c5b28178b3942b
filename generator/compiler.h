// What turns one source file into machine code: NVRTC, nvcc, or the emulator's stand-in for NVRTC.
#pragma once

#include "bundle.h"
#include "files.h"

typedef struct fk_compilation {
  const fk_files* files;  // the source and its headers
  const char* source;     // its path among them
  const char* target;

  fk_bytes code, log;
  char compiler[FK_NAME_BYTES];  // such as "NVRTC 13.0"
} fk_compilation;

typedef struct fk_compiler {
  // Threads may call it at once. On FK_COMPILE_FAILED the log says why.
  fk_status (*compile)(const struct fk_compiler* self, fk_compilation* compilation);
  char path[FK_PATH_BYTES];
  uint64_t identity;  // of this very build of the compiler; 0 if its output must not be cached
  fk_section_kind code_kind;
  bool line_info;
} fk_compiler;

// Finds NVRTC, but loads it only to compile: loading takes longer than all the rest of a cache hit.
// `folder`, which may be NULL, is searched before the usual places.
fk_status fk_nvrtc_find(const char* folder, fk_compiler* compiler);
