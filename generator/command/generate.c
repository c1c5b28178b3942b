// `flashkiln generate` writes a spec's source to a folder, and `flashkiln templates` the built-in templates. Neither
// overwrites a file that the user has edited.
#include <stdio.h>
#include <strings.h>
#include <unistd.h>

#include "command.h"
#include "manifest.h"
#include "resources.h"
#include "write.h"

static fk_status update_folder(const fk_options* options, const fk_files* files, const fk_files* recorded) {
  const char* folder = options->output;
  for (size_t i = 0; i < files->count && !options->force; i++) {
    const fk_entry* file = &files->entries[i];
    if (!fk_holds_edits(folder, file->path, recorded, &file->bytes)) continue;
    return FK_FAIL(FK_INVALID, "%s/%s has edits that would be lost; choose another folder, or pass --force", folder,
                   file->path);
  }
  FK_TRY(fk_write_files(folder, files));
  for (size_t i = 0; i < recorded->count; i++) {
    const char* stale = recorded->entries[i].path;
    char path[FK_PATH_BYTES];
    if (fk_files_find(files, stale) || fk_path(path, "%s/%s", folder, stale)) continue;
    if (fk_holds_edits(folder, stale, recorded, NULL)) {
      fprintf(stderr, "kept %s, which has edits but is no longer generated\n", path);
    } else {
      unlink(path);
    }
  }
  return FK_OK;
}

static fk_status write_with_manifest(const fk_options* options, fk_files* files) {
  fk_files recorded = {0};
  fk_status status = fk_manifest_add(files);
  if (!status) status = fk_manifest_read(options->output, &recorded);
  if (!status) status = update_folder(options, files, &recorded);
  fk_files_free(&recorded);
  return status;
}

// The name begins C identifiers, and must keep them apart from the library's.
static fk_status check_name(const fk_options* options) {
  const char* name = options->name;
  if (!name) return FK_OK;
  if (!options->standalone) return FK_FAIL(FK_INVALID, "--name applies only with --standalone");
  const size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
  const bool is_ours = !strcasecmp(name, "fk") || !strcasecmp(name, "flashkiln");
  if (!name[length] && length <= 64 && !fk_is_digit(*name) && !is_ours) return FK_OK;
  return FK_FAIL(FK_INVALID,
                 "--name is '%.80s'; it must be a C identifier of up to 64 characters, but not fk or flashkiln", name);
}

fk_status fk_command_generate(const fk_options* options) {
  FK_TRY(check_name(options));
  fk_sources sources;
  fk_status status = fk_input_sources(options, NULL, &sources);
  if (!status && options->standalone) {
    status = fk_sources_make_standalone(&sources, options->name ? options->name : "attention");
  }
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
