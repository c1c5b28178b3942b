#include "runtime.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "file.h"

fk_status fk_runtime_create(fk_runtime** runtime) {
  if (!runtime) return FK_FAIL(FK_INVALID, "runtime is NULL");
  *runtime = calloc(1, sizeof **runtime);
  if (!*runtime) return FK_NO_MEMORY();
  pthread_mutex_init(&(*runtime)->mutex, NULL);
  return FK_OK;
}

void fk_runtime_destroy(fk_runtime* runtime) {
  if (!runtime) return;
  if (runtime->provider) runtime->provider->destroy(runtime->provider);
  fk_variants_free(&runtime->variants);
  fk_variants_free(&runtime->replaced);
  pthread_mutex_destroy(&runtime->mutex);
  free(runtime);
}

void fk_set_log(fk_runtime* runtime, fk_log_callback callback, void* user) {
  if (!runtime) return;
  runtime->log = callback;
  runtime->log_user = user;
}

void fk_log(const fk_runtime* runtime, fk_log_level level, const char* format, ...) {
  if (!runtime->log) return;
  char message[FK_MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  runtime->log(runtime->log_user, level, message);
}

static bool reserve(fk_variants* list, size_t more) {
  fk_variant** items = realloc(list->items, (list->count + more + 1) * sizeof(fk_variant*));
  if (items) list->items = items;
  return items != NULL;
}

static int compare_names(const void* a, const void* b) {
  return strcmp((*(fk_variant* const*)a)->descriptor.name, (*(fk_variant* const*)b)->descriptor.name);
}

static fk_status adopt(fk_runtime* runtime, fk_variants* added) {
  fk_variants* loaded = &runtime->variants;
  if (!reserve(loaded, added->count) || !reserve(&runtime->replaced, loaded->count)) return FK_NO_MEMORY();
  qsort(added->items, added->count, sizeof(fk_variant*), compare_names);
  size_t kept = 0;
  for (size_t i = 0; i < loaded->count; i++) {
    if (bsearch(&loaded->items[i], added->items, added->count, sizeof(fk_variant*), compare_names)) {
      runtime->replaced.items[runtime->replaced.count++] = loaded->items[i];
    } else {
      loaded->items[kept++] = loaded->items[i];
    }
  }
  memcpy(loaded->items + kept, added->items, added->count * sizeof(fk_variant*));
  loaded->count = kept + added->count;
  added->count = 0;
  return FK_OK;
}

fk_status fk_runtime_adopt(fk_runtime* runtime, fk_variants* variants) {
  pthread_mutex_lock(&runtime->mutex);
  const fk_status status = variants->count ? adopt(runtime, variants) : FK_OK;
  pthread_mutex_unlock(&runtime->mutex);
  fk_variants_free(variants);
  return status;
}

fk_status fk_runtime_select(fk_runtime* runtime, const fk_facts* facts, fk_variant** chosen) {
  pthread_mutex_lock(&runtime->mutex);
  const fk_status status = fk_select(&runtime->variants, facts, chosen);
  pthread_mutex_unlock(&runtime->mutex);
  return status;
}

static fk_status load_bundle(fk_runtime* runtime, const void* bytes, size_t size, const char* origin) {
  if (!runtime) return FK_FAIL(FK_INVALID, "runtime is NULL");
  fk_variants variants;
  FK_TRY(fk_bundle_read(bytes, size, origin, &variants));
  return fk_runtime_adopt(runtime, &variants);
}

fk_status fk_load_bundle_memory(fk_runtime* runtime, const void* bytes, size_t size) {
  return bytes ? load_bundle(runtime, bytes, size, "the bundle in memory") : FK_FAIL(FK_INVALID, "bytes is NULL");
}

fk_status fk_load_bundle(fk_runtime* runtime, const char* path) {
  if (!path) return FK_FAIL(FK_INVALID, "path is NULL");
  fk_bytes bytes;
  FK_TRY(fk_file_read(path, &bytes));
  const fk_status status = load_bundle(runtime, bytes.data, bytes.size, path);
  fk_bytes_free(&bytes);
  return status;
}
