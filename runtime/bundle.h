// Reads bundles, the files that hold compiled variants and their tuning rows. docs/formats.md has the layout.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

#include "driver.h"
#include "table.h"

#define FK_BUNDLE_MAGIC "FKBUNDLE"

enum {
  FK_BUNDLE_VERSION = 1,
  FK_BUNDLE_AT_VERSION = 8,
  FK_BUNDLE_AT_CHECKSUM = 16,
  FK_BUNDLE_AT_SIZE = 24,  // the checksum covers the bytes from here on
  FK_BUNDLE_HEADER_BYTES = 32,
  FK_SECTION_HEADER_BYTES = 16,
};

// A variant takes two sections: its descriptor, and then its code.
typedef enum fk_section_kind {
  FK_SECTION_DESCRIPTOR = 1,
  FK_SECTION_CUBIN = 2,  // a cubin, or for a portable target PTX with its NUL
  FK_SECTION_EMULATOR_CODE = 3,
  FK_SECTION_TUNING = 4,  // a tuning table's text, which may stand between variants
} fk_section_kind;

typedef struct fk_variant {
  fk_descriptor descriptor;
  fk_section_kind code_kind;
  void* code;
  size_t code_bytes;
  cu_library library;                 // the code in the driver, loaded by the first plan that uses it
  bool was_forced;                    // the JIT built it because a problem named it, so it may be a poor choice
  atomic_bool jit_was_asked, warned;  // the JIT was asked for a better variant; the log has said that this is slow
} fk_variant;

typedef struct fk_variants {
  fk_variant** items;
  size_t count;
} fk_variants;

typedef struct fk_bundle {
  fk_variants variants;
  fk_table tuning;
} fk_bundle;

uint64_t fk_bundle_checksum(const void* bundle, size_t size);

// Checks the header and the checksum.
fk_status fk_bundle_check(const void* bytes, size_t size);

// `origin` names the bundle in messages. On failure there is nothing to free.
fk_status fk_bundle_read(const void* bytes, size_t size, const char* origin, fk_bundle* bundle);
fk_status fk_bundle_load(const char* path, fk_bundle* bundle);
void fk_bundle_free(fk_bundle* bundle);

// Adds a variant that has no code yet.
fk_status fk_variants_add(fk_variants* variants, const char* descriptor, size_t size, const char* origin);
void fk_variants_free(fk_variants* variants);
