// Runs kernels that were compiled ahead of time. It links only libflashkiln: no Lua, NVRTC or CUDA toolkit.
//
//   flashkiln build specs/demo.lua -o demo.fkb
//   example_from_bundle demo.fkb
#include "attend.h"

int main(int count, char** arguments) {
  if (count != 2) return fprintf(stderr, "usage: %s FILE.fkb\n", arguments[0]), 2;
  fk_runtime* runtime;
  check(fk_runtime_create(&runtime));
  check(fk_load_bundle(runtime, arguments[1]));
  attend(runtime);
  fk_runtime_destroy(runtime);
  return 0;
}
