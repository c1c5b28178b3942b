// The runtime: the loaded variants, and the JIT that it may ask for more.
#pragma once

#include <pthread.h>

#include "select.h"

// The JIT, as the runtime sees it. libflashkiln_jit supplies one.
typedef struct fk_provider {
  // Fails if no variant that it can generate fits. With `load`, it also adds its variants to the runtime.
  fk_status (*provide)(struct fk_provider* self, const fk_facts* facts, bool load);
  void (*destroy)(struct fk_provider* self);
} fk_provider;

struct fk_runtime {
  pthread_mutex_t mutex;  // guards the lists and each variant's library
  fk_variants variants;
  fk_variants replaced;  // by later ones of the same name; plans may still use them
  fk_provider* provider;
  fk_log_callback log;
  void* log_user;
};

void fk_log(const fk_runtime* runtime, fk_log_level level, const char* format, ...) FK_PRINTF(3);

// Takes the variants over, whatever the result. Each replaces any loaded one of its name.
fk_status fk_runtime_adopt(fk_runtime* runtime, fk_variants* variants);

// Whether a chosen variant stands without asking the JIT. A slow one must not hide a fast one that it could build.
static inline bool fk_is_settled(const fk_variant* variant, const fk_facts* facts) {
  return facts->variant || variant->jit_default || !fk_descriptor_flaw(&variant->descriptor).at;
}

// fk_select on the loaded variants.
fk_status fk_runtime_select(fk_runtime* runtime, const fk_facts* facts, fk_variant** chosen);
