// The runtime: the loaded variants, and the JIT that it may ask for more.
#pragma once

#include <pthread.h>

#include "record.h"
#include "select.h"

// The runtime's interface to the JIT, which libflashkiln_jit implements.
typedef struct fk_provider {
  // `provide` builds variants for the problems, and adds them to the runtime. `survey` builds nothing, and applies
  // fk_survey to the variants that it would build. Both fail if no variant that the JIT can generate fits.
  fk_status (*provide)(struct fk_provider* self, const fk_facts* problems, size_t count);
  fk_status (*survey)(struct fk_provider* self, const fk_facts* facts, fk_layout* most);
  // Gives the descriptors, without code, of the variants that the tuner would try. It leaves the bundle empty if
  // compiling is forbidden. The caller frees the bundle whatever the result.
  fk_status (*propose)(struct fk_provider* self, const fk_facts* facts, fk_bundle* candidates);
  void (*destroy)(struct fk_provider* self);
} fk_provider;

struct fk_runtime {
  pthread_mutex_t mutex;  // guards the catalog, the defined graphs, the record and each variant's library
  fk_catalog catalog;
  fk_graph** defined;  // by fk_define_functions
  size_t defined_count;
  fk_record record;
  fk_provider* provider;
  fk_log_callback log;
  void* log_user;
  atomic_bool warned_of_diagonal, warned_of_gpu;
  char unheard_warning[FK_WARNING_BYTES];  // a warning about a table, kept until a log callback is set
};

void fk_log(const fk_runtime* runtime, fk_log_level level, const char* format, ...) FK_PRINTF(3);

// Returns the graph of defined or loaded functions, or NULL. It lives as long as the runtime.
const fk_graph* fk_runtime_graph(fk_runtime* runtime, int64_t id);

// These call fk_catalog_add and fk_select while holding the runtime's mutex.
fk_status fk_runtime_adopt(fk_runtime* runtime, fk_bundle* bundle);
fk_status fk_runtime_select(fk_runtime* runtime, const fk_facts* facts, fk_choice* choice);
