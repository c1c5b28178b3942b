// flashkiln generate and flashkiln templates. A manifest of hashes tells what we wrote from what the user has edited
// since.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "command.h"
#include "hash.h"
#include "resources.h"
#include "write.h"

#define MANIFEST "manifest.txt"
#define MANIFEST_TITLE "# Written by flashkiln generate: the XXH64 and the path of each file.\n"

enum { HASH_DIGITS = 16 };

static void hash_text(const fk_bytes* bytes, char text[HASH_DIGITS + 1]) {
  snprintf(text, HASH_DIGITS + 1, "%016" PRIx64, XXH64(bytes->data, bytes->size, 0));
}

static fk_status add_manifest(fk_files* files) {
  fk_buffer buffer = {0};
  fk_buffer_print(&buffer, MANIFEST_TITLE);
  for (size_t i = 0; i < files->count; i++) {
    char hash[HASH_DIGITS + 1];
    hash_text(&files->entries[i].bytes, hash);
    fk_buffer_print(&buffer, "%s  %s\n", hash, files->entries[i].path);
  }
  fk_bytes manifest;
  FK_TRY(fk_buffer_finish(&buffer, &manifest));
  const fk_status status = fk_files_add(files, MANIFEST, manifest.data, manifest.size);
  fk_bytes_free(&manifest);
  return status;
}

// The hashes that the folder's manifest records, by path, its own included.
static fk_status read_manifest(const char* folder, fk_files* recorded) {
  fk_bytes manifest;
  if (fk_read_from_folder(folder, MANIFEST, &manifest)) return FK_OK;
  char own_hash[HASH_DIGITS + 1];
  hash_text(&manifest, own_hash);
  const bool ours = strncmp(manifest.data, MANIFEST_TITLE, strlen(MANIFEST_TITLE)) == 0;
  fk_status status = ours ? fk_files_add(recorded, MANIFEST, own_hash, HASH_DIGITS) : FK_OK;
  char* rest = manifest.data;
  for (const char* line; ours && !status && (line = strsep(&rest, "\n"));) {
    if (*line == '#' || strlen(line) <= HASH_DIGITS + 2 || strstr(line, "../")) continue;
    status = fk_files_add(recorded, line + HASH_DIGITS + 2, line, HASH_DIGITS);
  }
  fk_bytes_free(&manifest);
  return status;
}

// Whether the folder holds a file there that is neither what we wrote last time nor `fresh`, which may be NULL.
static bool holds_edits(const char* folder, const char* path, const fk_files* recorded, const fk_bytes* fresh) {
  fk_bytes present;
  if (fk_read_from_folder(folder, path, &present)) return false;
  char hash[HASH_DIGITS + 1];
  hash_text(&present, hash);
  const fk_entry* record = fk_files_find(recorded, path);
  const bool is_fresh = fresh && fresh->size == present.size && !memcmp(fresh->data, present.data, present.size);
  fk_bytes_free(&present);
  return !is_fresh && !(record && strcmp(record->bytes.data, hash) == 0);
}

static fk_status update_folder(const fk_options* options, const fk_files* files, const fk_files* recorded) {
  const char* folder = options->output;
  for (size_t i = 0; i < files->count && !options->force; i++) {
    const fk_entry* file = &files->entries[i];
    if (!holds_edits(folder, file->path, recorded, &file->bytes)) continue;
    return FK_FAIL(FK_INVALID, "%s/%s has edits that would be lost; choose another folder, or pass --force", folder,
                   file->path);
  }
  FK_TRY(fk_write_files(folder, files));
  for (size_t i = 0; i < recorded->count; i++) {
    const char* stale = recorded->entries[i].path;
    char path[FK_PATH_BYTES];
    if (fk_files_find(files, stale) || fk_path(path, "%s/%s", folder, stale)) continue;
    if (holds_edits(folder, stale, recorded, NULL)) {
      fprintf(stderr, "kept %s, which has edits but is no longer generated\n", path);
    } else {
      unlink(path);
    }
  }
  return FK_OK;
}

static fk_status write_with_manifest(const fk_options* options, fk_files* files) {
  fk_files recorded = {0};
  fk_status status = add_manifest(files);
  if (!status) status = read_manifest(options->output, &recorded);
  if (!status) status = update_folder(options, files, &recorded);
  fk_files_free(&recorded);
  return status;
}

fk_status fk_command_generate(const fk_options* options) {
  fk_sources sources;
  fk_status status = fk_input_sources(options, NULL, &sources);
  if (!status) status = write_with_manifest(options, &sources.files);
  for (size_t i = 0; !status && i < sources.files.count; i++) {
    const char* path = sources.files.entries[i].path;
    if (fk_ends_with(path, ".cu")) printf("%s/%s\n", options->output, path);
  }
  fk_sources_free(&sources);
  return status;
}

fk_status fk_command_templates(const fk_options* options) {
  fk_files files = {0};
  fk_status status = fk_resource_list(NULL, "specs/", "", &files);
  if (!status) status = fk_resource_list(NULL, "templates/", "", &files);
  for (size_t i = 0; !status && i < files.count; i++) {
    fk_bytes_free(&files.entries[i].bytes);
    status = fk_resource_read(NULL, files.entries[i].path, &files.entries[i].bytes);
  }
  if (!status) status = write_with_manifest(options, &files);
  if (!status) printf("wrote %zu files; FLASHKILN_OVERRIDES='%s' uses them\n", files.count, options->output);
  fk_files_free(&files);
  return status;
}
