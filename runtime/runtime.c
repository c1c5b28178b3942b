// Creates and destroys runtimes, loads bundles and tables into them, and writes to their log.
#include "runtime.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static fk_status in_variable(const char* name, fk_status status) {
  return status ? FK_FAIL(status, "%s: %s", name, fk_last_error()) : FK_OK;
}

static fk_status read_environment(fk_runtime* runtime) {
  const char *table = fk_environment("FLASHKILN_TUNING"), *record = fk_environment("FLASHKILN_RECORD");
  if (table && !fk_environment_is_off("FLASHKILN_TUNING")) {
    FK_TRY(in_variable("FLASHKILN_TUNING", fk_load_tuning(runtime, table)));
  }
  return record ? fk_record_open(&runtime->record, record) : FK_OK;
}

fk_status fk_runtime_create(fk_runtime** runtime) {
  if (!runtime) return FK_FAIL(FK_INVALID, "runtime is NULL");
  *runtime = calloc(1, sizeof **runtime);
  if (!*runtime) return FK_NO_MEMORY();
  pthread_mutex_init(&(*runtime)->mutex, NULL);
  const fk_status status = read_environment(*runtime);
  if (status) fk_runtime_destroy(*runtime), *runtime = NULL;
  return status;
}

void fk_runtime_destroy(fk_runtime* runtime) {
  if (!runtime) return;
  if (runtime->provider) runtime->provider->destroy(runtime->provider);
  fk_catalog_free(&runtime->catalog);
  for (size_t i = 0; i < runtime->defined_count; i++) free(runtime->defined[i]);
  free((void*)runtime->defined);
  fk_record_close(&runtime->record);
  pthread_mutex_destroy(&runtime->mutex);
  free(runtime);
}

void fk_set_log(fk_runtime* runtime, fk_log_callback callback, void* user) {
  if (!runtime) return;
  runtime->log = callback;
  runtime->log_user = user;
  if (!callback || !*runtime->unheard_warning) return;
  fk_log(runtime, FK_LOG_WARNING, "%s", runtime->unheard_warning);
  *runtime->unheard_warning = '\0';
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

fk_status fk_runtime_adopt(fk_runtime* runtime, fk_bundle* bundle) {
  const char* warning = bundle->tuning.warning;
  if (*warning) fk_log(runtime, FK_LOG_WARNING, "%s", warning);
  pthread_mutex_lock(&runtime->mutex);
  if (*warning && !runtime->log) memcpy(runtime->unheard_warning, warning, FK_WARNING_BYTES);
  const fk_status status = fk_catalog_add(&runtime->catalog, bundle);
  pthread_mutex_unlock(&runtime->mutex);
  return status;
}

fk_status fk_runtime_select(fk_runtime* runtime, const fk_facts* facts, fk_choice* choice) {
  pthread_mutex_lock(&runtime->mutex);
  const fk_status status = fk_select(&runtime->catalog, facts, choice);
  pthread_mutex_unlock(&runtime->mutex);
  return status;
}

fk_status fk_load_bundle_memory(fk_runtime* runtime, const void* bytes, size_t size) {
  if (!runtime || !bytes) return FK_FAIL(FK_INVALID, "%s is NULL", runtime ? "bytes" : "runtime");
  fk_bundle bundle;
  FK_TRY(fk_bundle_read(bytes, size, "the bundle in memory", &bundle));
  return fk_runtime_adopt(runtime, &bundle);
}

fk_status fk_load_bundle(fk_runtime* runtime, const char* path) {
  if (!runtime || !path) return FK_FAIL(FK_INVALID, "%s is NULL", runtime ? "path" : "runtime");
  fk_bundle bundle;
  FK_TRY(fk_bundle_load(path, &bundle));
  return fk_runtime_adopt(runtime, &bundle);
}

fk_status fk_load_tuning(fk_runtime* runtime, const char* path) {
  if (!runtime || !path) return FK_FAIL(FK_INVALID, "%s is NULL", runtime ? "path" : "runtime");
  fk_bundle bundle = {0};
  FK_TRY(fk_table_load(&bundle.tuning, path));
  return fk_runtime_adopt(runtime, &bundle);
}
