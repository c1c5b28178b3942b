// Gives out the ids of users' functions, and finds the graph that an id stands for.
#include <stdlib.h>

#include "runtime.h"

// Later variants come first, so that a name means the functions that were loaded last. The caller holds the mutex.
static const fk_graph* find(const fk_runtime* runtime, int64_t id, const char* name) {
  const fk_variants* loaded = &runtime->catalog.variants;
  for (size_t i = runtime->defined_count + loaded->count; i-- > 0;) {
    const fk_graph* graph =
        i < runtime->defined_count ? runtime->defined[i] : loaded->items[i - runtime->defined_count]->descriptor.graph;
    if (graph && (name ? strcmp(graph->name, name) == 0 : graph->id == id)) return graph;
  }
  return NULL;
}

const fk_graph* fk_runtime_graph(fk_runtime* runtime, int64_t id) {
  if (!id) return NULL;
  pthread_mutex_lock(&runtime->mutex);
  const fk_graph* graph = find(runtime, id, NULL);
  pthread_mutex_unlock(&runtime->mutex);
  return graph;
}

fk_status fk_define_functions(fk_runtime* runtime, const char* text, int64_t* functions) {
  if (!runtime || !text || !functions) {
    return FK_FAIL(FK_INVALID, "%s is NULL", !runtime ? "runtime" : !text ? "text" : "functions");
  }
  fk_graph* graph = NULL;
  FK_TRY(fk_graph_parse(fk_text_of(text), &graph));
  *functions = graph->id;
  pthread_mutex_lock(&runtime->mutex);
  const bool is_known = find(runtime, graph->id, NULL);
  fk_graph** place = is_known ? NULL : fk_array_push(&runtime->defined, &runtime->defined_count, sizeof(fk_graph*));
  if (place) *place = graph;
  pthread_mutex_unlock(&runtime->mutex);
  if (!place) free(graph);
  return place || is_known ? FK_OK : FK_NO_MEMORY();
}

fk_status fk_find_functions(fk_runtime* runtime, const char* name, int64_t* functions) {
  if (!runtime || !name || !functions) {
    return FK_FAIL(FK_INVALID, "%s is NULL", !runtime ? "runtime" : !name ? "name" : "functions");
  }
  pthread_mutex_lock(&runtime->mutex);
  const fk_graph* graph = find(runtime, 0, name);
  pthread_mutex_unlock(&runtime->mutex);
  if (!graph) return FK_FAIL(FK_INVALID, "no functions named '%.60s' are loaded; load their spec or bundle", name);
  *functions = graph->id;
  return FK_OK;
}
