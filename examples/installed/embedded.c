// Runs kernels that flashkiln_embed_bundle has compiled into the program.
#include "../attend.h"
#include "kernels.h"

int main(void) {
  fk_runtime* runtime;
  check(fk_runtime_create(&runtime));
  check(fk_load_bundle_memory(runtime, kernels, kernels_size));
  attend(runtime);
  fk_runtime_destroy(runtime);
  return 0;
}
