// Generated source: for each variant NAME.cu and NAME.launch, and the headers that they include.
#pragma once

#include "bundle.h"
#include "files.h"

typedef struct fk_sources {
  fk_files files;
  fk_bytes* notices;  // one for each combination that a spec asked for in vain
  size_t notice_count;
} fk_sources;

// Each adds to `sources`, which starts zeroed, and which the caller frees whatever the result.
// `overrides` and `target` may be NULL; `origin` names the spec in messages.
fk_status fk_sources_from_spec(const char* overrides, const fk_bytes* spec, const char* origin, const char* target,
                               fk_sources* sources);
fk_status fk_sources_from_name(const char* overrides, const char* variant, fk_sources* sources);
fk_status fk_sources_from_folder(const char* folder, fk_sources* sources);

// The forced variant, or else the default variants of the problem's kind.
fk_status fk_sources_from_facts(const char* overrides, const fk_facts* facts, fk_sources* sources);

// The variants' descriptors, without code, in the order of their files. The caller frees them whatever the result.
fk_status fk_sources_describe(const fk_sources* sources, fk_variants* variants);

void fk_sources_free(fk_sources* sources);

static inline bool fk_is_descriptor(const fk_entry* entry) { return fk_ends_with(entry->path, ".launch"); }

// NAME.cu for NAME.launch.
fk_status fk_source_path(char path[FK_PATH_BYTES], const char* descriptor_path);
