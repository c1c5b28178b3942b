#include "cache.h"

#include <inttypes.h>
#include <string.h>

#include "hash.h"

fk_status fk_cache_folder(const char* given, char folder[FK_PATH_BYTES]) {
  const char* named = given ? given : fk_environment("FLASHKILN_CACHE_DIR");
  const char* caches = fk_environment("XDG_CACHE_HOME");
  const char* home = fk_environment("HOME");
  if (named) return fk_path(folder, "%s", named);
  if (caches) return fk_path(folder, "%s/flashkiln", caches);
  if (home) return fk_path(folder, "%s/.cache/flashkiln", home);
  *folder = '\0';
  return FK_OK;
}

static void hash_entry(XXH3_state_t* state, const fk_entry* entry) {
  XXH3_128bits_update(state, entry->path, strlen(entry->path) + 1);
  XXH3_128bits_update(state, &entry->bytes.size, sizeof entry->bytes.size);
  XXH3_128bits_update(state, entry->bytes.data, entry->bytes.size);
}

fk_status fk_cache_path(const char* folder, const char* variant, const fk_entry* descriptor, const fk_files* files,
                        const fk_compiler* compiler, bool line_info, char path[FK_PATH_BYTES]) {
  // Our version stands for the compiler's options, but for line info; the descriptor names the target.
  const uint64_t settings[] = {compiler->identity, line_info, compiler->code_kind};
  XXH3_state_t state;
  XXH3_128bits_reset(&state);
  XXH3_128bits_update(&state, FK_VERSION, sizeof FK_VERSION);
  XXH3_128bits_update(&state, settings, sizeof settings);
  hash_entry(&state, descriptor);
  for (size_t i = 0; i < files->count; i++) hash_entry(&state, &files->entries[i]);
  const XXH128_hash_t hash = XXH3_128bits_digest(&state);
  return fk_path(path, "%s/%s.%016" PRIx64 "%016" PRIx64 ".fkb", folder, variant, hash.high64, hash.low64);
}

bool fk_cache_read(const char* path, fk_bytes* bundle) {
  if (fk_file_read(path, bundle)) return false;
  if (!fk_bundle_check(bundle->data, bundle->size)) return true;
  fk_bytes_free(bundle);
  return false;
}
