// Compiles its kernel at the first plan, or takes it from the disk cache. It links libflashkiln_jit, which has the
// templates built in, so it needs no file of flashkiln's at run time: only NVRTC.
//
//   example_from_jit
//   example_from_jit 'attention { dtype = "bf16", head_dim = 128, mask = "causal", tile = { q = 64, kv = 64 } }'
#include "attend.h"

static void print_log(void* user, fk_log_level level, const char* message) {
  fprintf(user, "%s: %s\n", level == FK_LOG_WARNING ? "warning" : "info", message);
}

int main(int count, char** arguments) {
  fk_runtime* runtime;
  check(fk_runtime_create(&runtime));
  fk_set_log(runtime, print_log, stderr);
  check(fk_jit_enable(runtime, NULL));
  if (count > 1) check(fk_jit_load_spec(runtime, arguments[1], "the argument", "native"));
  attend(runtime);
  fk_runtime_destroy(runtime);
  return 0;
}
