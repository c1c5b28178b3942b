// Serves the files that are embedded in the generator, or the user's overrides of them.
#include "resources.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "manifest.h"

static const struct {
  const char* path;
  const char* text;
} embedded[] = {
#include "embedded_resources.inc"
};

// These map the first release's template paths to today's: a path that began with `from` now begins with `to`, if there
// is such a file.
static const struct {
  const char *from, *to;
} moves[] = {
    {"contracts/features.cu.in", "prelude.cu.in"},
    {"contracts/empty_rows.cuh", "forward/finish.cuh"},
    {"contracts/empty_rows.launch.in", "launch/finish.launch.in"},
    {"contracts/", "core/"},
    {"contracts/", "work/"},
    {"contracts/", "forward/"},
    {"contracts/", "backward/"},
    {"contracts/", "features/"},
    {"contracts/", "features/custom_mask/"},
    {"contracts/", "launch/"},
    {"contracts/no_descales.cuh", "narrow/no_descales.cuh"},
    {"wgmma/", "families/wgmma/"},
    {"wgmma/", "tma/"},
    {"wgmma/consumer_fp8.cu.in", "families/wgmma/fp8_owner.cu.in"},
    {"warp/", "families/warp/"},
    {"fma/", "families/fma/"},
    {"decode/", "families/decode/"},
    {"cells.lua", "features/custom_mask/cells.lua"},
    {"feature_registers.lua", "features.lua"},
    {"header.launch.in", "launch/header.launch.in"},
    {"sweeps.lua", "backward/sweeps.lua"},
    {"tile_bytes.lua", "core/tile_bytes.lua"},
};

static bool starts_with(const char* text, const char* start) { return strncmp(text, start, strlen(start)) == 0; }

static bool exists(const char* overrides, const char* path, char full[FK_PATH_BYTES]) {
  return overrides && !fk_path(full, "%s/%s", overrides, path) && access(full, F_OK) == 0;
}

// A copy that `flashkiln templates` wrote, and that nobody has edited, stands for the built-in file. So a folder from
// an earlier release does not mix that release's templates with this one's.
static bool overridden(const char* overrides, const char* path, char full[FK_PATH_BYTES]) {
  if (!exists(overrides, path, full)) return false;
  fk_files recorded = {0};
  const bool is_copy = !fk_manifest_read(overrides, &recorded) && fk_files_find(&recorded, path) &&
                       access(full, R_OK) == 0 && !fk_holds_edits(overrides, path, &recorded, NULL);
  fk_files_free(&recorded);
  return !is_copy;
}

static fk_status refuse_old_paths(const char* overrides, const char* path) {
  for (size_t i = 0; starts_with(path, "templates/") && i < FK_COUNT(moves); i++) {
    const char* name = path + strlen("templates/");
    char old[FK_PATH_BYTES], full[FK_PATH_BYTES];
    if (!starts_with(name, moves[i].to)) continue;
    FK_TRY(fk_path(old, "templates/%s%s", moves[i].from, name + strlen(moves[i].to)));
    if (!overridden(overrides, old, full)) continue;
    return FK_FAIL(FK_INVALID,
                   "%s is at an earlier release's path, and is now %s; make your edits in that file, which "
                   "`flashkiln templates` writes, and remove the old one",
                   full, path);
  }
  return FK_OK;
}

fk_status fk_resource_overrides(const char* given, const char** overrides) {
  struct stat status;
  *overrides = given ? given : fk_environment("FLASHKILN_OVERRIDES");
  if (!*overrides) return FK_OK;
  if (stat(*overrides, &status) != 0 || !S_ISDIR(status.st_mode)) {
    return FK_FAIL(FK_INVALID, "%s is '%s', which is not a folder", given ? "overrides" : "FLASHKILN_OVERRIDES",
                   *overrides);
  }
  for (size_t i = 0; i < FK_COUNT(embedded); i++) FK_TRY(refuse_old_paths(*overrides, embedded[i].path));
  return FK_OK;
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
    if (starts_with(path, folder) && fk_ends_with(path, suffix)) FK_TRY(fk_files_add(names, path, "", 0));
  }
  char full[FK_PATH_BYTES];
  return exists(overrides, folder, full) ? fk_files_list(names, full, folder, suffix) : FK_OK;
}
