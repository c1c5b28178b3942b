// A fuzz target's main function where there is no libFuzzer: it runs each file that is named.
#include <stdio.h>

#include "file.h"
#include "fuzz.h"

int main(int count, char** paths) {
  for (int i = 1; i < count; i++) {
    fk_bytes bytes;
    if (fk_file_read(paths[i], 1, &bytes)) return fprintf(stderr, "%s\n", fk_last_error()), 1;
    LLVMFuzzerTestOneInput((const uint8_t*)bytes.data, bytes.size);
    fk_bytes_free(&bytes);
  }
  return count > 1 ? 0 : 1;
}
