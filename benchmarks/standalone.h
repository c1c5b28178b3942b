// Loads a shared library that nvcc has built from a standalone folder with the default name.
#pragma once

#include <dlfcn.h>

#include "base.h"

typedef struct standalone {
  fk_status (*workspace_bytes)(const fk_problem* problem, size_t* bytes, size_t* state_bytes);
  fk_status (*default_args)(const fk_problem* problem, fk_args* args);
  fk_status (*launch)(const fk_problem* problem, const fk_args* args);
  const char* (*last_error)(void);
} standalone;

static inline fk_status load_standalone(const char* path, standalone* folder) {
  void* library = dlopen(path, RTLD_LAZY);
  if (!library) return FK_FAIL(FK_INVALID, "%s", dlerror());
  *(void**)&folder->workspace_bytes = dlsym(library, "attention_workspace_bytes");
  *(void**)&folder->default_args = dlsym(library, "attention_default_args");
  *(void**)&folder->launch = dlsym(library, "attention_launch");
  *(void**)&folder->last_error = dlsym(library, "attention_last_error");
  return folder->launch ? FK_OK : FK_FAIL(FK_INVALID, "%s has no attention_launch", path);
}
