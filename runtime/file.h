// Whole files in memory.
#pragma once

#include "base.h"

// Owned bytes. Unless `data` is NULL, a NUL follows them.
typedef struct fk_bytes {
  char* data;
  size_t size;
} fk_bytes;

// A path that names no readable file is FK_INVALID.
fk_status fk_file_read(const char* path, fk_bytes* bytes);
void fk_bytes_free(fk_bytes* bytes);
