// The disk cache. An entry is a bundle of one variant, named by a hash of all that went into it.
// It takes no locks: writers rename whole files into place, and readers check what they read.
#pragma once

#include "compiler.h"

// The given folder, or else FLASHKILN_CACHE_DIR, or else the user's. It is empty if there is to be no cache.
fk_status fk_cache_folder(const char* given, char folder[FK_PATH_BYTES]);

fk_status fk_cache_path(const char* folder, const char* variant, const fk_entry* descriptor, const fk_files* files,
                        const fk_compiler* compiler, bool line_info, char path[FK_PATH_BYTES]);

// False if the entry is missing or damaged.
bool fk_cache_read(const char* path, fk_bytes* bundle);
