#include "resources.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const struct {
  const char* path;
  const char* text;
} embedded[] = {
#include "embedded_resources.inc"
};

fk_status fk_resource_overrides(const char* given, const char** overrides) {
  struct stat status;
  *overrides = given ? given : fk_environment("FLASHKILN_OVERRIDES");
  if (!*overrides || (stat(*overrides, &status) == 0 && S_ISDIR(status.st_mode))) return FK_OK;
  return FK_FAIL(FK_INVALID, "%s is '%s', which is not a folder", given ? "overrides" : "FLASHKILN_OVERRIDES",
                 *overrides);
}

static bool overridden(const char* overrides, const char* path, char full[FK_PATH_BYTES]) {
  return overrides && !fk_path(full, "%s/%s", overrides, path) && access(full, F_OK) == 0;
}

static fk_status read_override(const char* path, fk_bytes* bytes) {
  enum { MAX_MIB = 16 };
  fk_bytes saved;
  fk_text text;
  FK_TRY(fk_file_read(path, MAX_MIB, &saved));
  fk_status status = fk_text_open(saved.data, saved.size, MAX_MIB, path, &text);
  if (!status) status = fk_bytes_copy(text.at, (size_t)fk_text_length(text), bytes);
  fk_bytes_free(&saved);
  return status;
}

fk_status fk_resource_read(const char* overrides, const char* path, fk_bytes* bytes) {
  char full[FK_PATH_BYTES];
  if (overridden(overrides, path, full)) return read_override(full, bytes);
  for (size_t i = 0; i < FK_COUNT(embedded); i++) {
    if (strcmp(embedded[i].path, path) == 0) return fk_bytes_copy(embedded[i].text, strlen(embedded[i].text), bytes);
  }
  return FK_FAIL(FK_INVALID, "there is no built-in file %s", path);
}

fk_status fk_resource_list(const char* overrides, const char* folder, const char* suffix, fk_files* names) {
  for (size_t i = 0; i < FK_COUNT(embedded); i++) {
    const char* path = embedded[i].path;
    if (strncmp(path, folder, strlen(folder)) == 0 && fk_ends_with(path, suffix))
      FK_TRY(fk_files_add(names, path, "", 0));
  }
  char full[FK_PATH_BYTES];
  return overridden(overrides, folder, full) ? fk_files_list(names, full, folder, suffix) : FK_OK;
}
