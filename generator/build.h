// Compiles generated source into a bundle, in parallel and through the cache. The JIT and the command share it.
#pragma once

#include "compiler.h"
#include "sources.h"

// What became of one variant.
typedef struct fk_build_event {
  const char* variant;
  bool cached;
  double seconds;
  const char* cache_failure;  // why it could not be stored, or NULL
} fk_build_event;

typedef struct fk_build_options {
  const fk_toolchain* toolchain;
  const char* cache_folder;  // NULL or empty for none
  long threads;              // 0 for one on each core
  // Called from the building threads, one at a time. May be NULL.
  void (*notify)(void* user, const fk_build_event* event);
  void* user;
} fk_build_options;

fk_status fk_build(const fk_sources* sources, const fk_build_options* options, fk_bytes* bundle);
