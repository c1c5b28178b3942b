// Whole files in memory.
#pragma once

#include "base.h"

// Owned bytes. Unless `data` is NULL, a NUL follows them.
typedef struct fk_bytes {
  char* data;
  size_t size;
} fk_bytes;

enum { FK_MAX_FILE_MIB = 4096 };

// A path that names no readable file, or too large a one, is FK_INVALID.
fk_status fk_file_read(const char* path, size_t most_mib, fk_bytes* bytes);
void fk_bytes_free(fk_bytes* bytes);
