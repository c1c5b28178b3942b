// Generates source: NAME.cu and NAME.launch for each variant, and the headers that they include.
#pragma once

#include "bundle.h"
#include "files.h"

#define FK_ROWS_FILE "tuning.tsv"

typedef struct fk_sources {
  fk_files files;
  fk_bytes* notices;  // a message for each combination in a spec that was skipped
  size_t notice_count;
} fk_sources;

// The settings for generating. Every field may be zero.
typedef struct fk_generator {
  const char* overrides;
  const char* target;      // a name or a record's path, which replaces the spec's or the device's
  const fk_table* tuning;  // where no tiling is asked for, the variants that it names join the defaults
  bool candidates;         // where no tiling is asked for, the tuner's candidates join the defaults too
  int64_t device;          // the ordinal of the GPU that the target `native` means
} fk_generator;

// Each adds to `sources`, which starts zeroed, and which the caller frees whatever the result.
// `origin` names the spec in messages.
fk_status fk_sources_from_spec(const fk_generator* generator, const fk_bytes* spec, const char* origin,
                               fk_sources* sources);
fk_status fk_sources_from_folder(const char* folder, fk_sources* sources);

// Generates each problem's forced variant, or else all the variants of its kind. A problem that forces a full name
// needs no other fact.
fk_status fk_sources_from_facts(const fk_generator* generator, const fk_facts* problems, size_t count,
                                fk_sources* sources);
fk_status fk_sources_from_rows(const fk_generator* generator, const fk_table* problems, fk_sources* sources);

// Copies the tuning rows that name one of the variants into FK_ROWS_FILE, which goes into the bundle.
fk_status fk_sources_add_rows(fk_sources* sources, const fk_table* tuning);

// Parses the descriptors, in the order of their files, and the tuning rows, into a bundle that has no code. The caller
// frees it whatever the result.
fk_status fk_sources_describe(const fk_sources* sources, fk_bundle* described);

// Replaces the files with those of a standalone folder, whose C functions begin with `name`; see docs/standalone.md.
fk_status fk_sources_make_standalone(fk_sources* sources, const char* name);

void fk_sources_free(fk_sources* sources);

static inline bool fk_is_descriptor(const fk_entry* entry) { return fk_ends_with(entry->path, ".launch"); }

// Gives the path NAME.cu for the path NAME.launch.
fk_status fk_source_path(char path[FK_PATH_BYTES], const char* descriptor_path);
