#include "sources.h"

#include <stdlib.h>
#include <string.h>

#include "lua_host.h"
#include "resources.h"

fk_status fk_source_path(char path[FK_PATH_BYTES], const char* descriptor_path) {
  return fk_path(path, "%.*s.cu", (int)(strlen(descriptor_path) - strlen(".launch")), descriptor_path);
}

// Adds the source of each descriptor in `named`, with its headers.
static fk_status gather_sources(const fk_files* named, fk_reader read, const void* place, fk_files* files) {
  for (size_t i = 0; i < named->count; i++) {
    char path[FK_PATH_BYTES];
    if (!fk_is_descriptor(&named->entries[i])) continue;
    FK_TRY(fk_files_gather(files, named->entries[i].path, read, place));
    FK_TRY(fk_source_path(path, named->entries[i].path));
    FK_TRY(fk_files_gather(files, path, read, place));
  }
  return FK_OK;
}

typedef struct generation {
  const char* overrides;
  fk_files rendered;
  fk_sources* sources;
} generation;

static fk_status read_rendered_or_built_in(const void* place, const char* path, fk_bytes* bytes) {
  const generation* g = place;
  if (fk_files_find(&g->rendered, path)) return fk_read_from_files(&g->rendered, path, bytes);
  char resource[FK_PATH_BYTES];
  FK_TRY(fk_path(resource, "templates/%s", path));
  return fk_resource_read(g->overrides, resource, bytes);
}

static fk_status read_sources(lua_State* lua, void* output) {
  generation* g = output;
  const int files = lua_gettop(lua) - 1, notices = files + 1;
  size_t size = 0;
  for (lua_Integer i = 1; lua_geti(lua, notices, i) != LUA_TNIL; i++, lua_pop(lua, 1)) {
    const char* text = luaL_checklstring(lua, -1, &size);
    fk_bytes* notice = FK_PUSH(g->sources->notices, g->sources->notice_count);
    FK_TRY(notice ? fk_bytes_copy(text, size, notice) : FK_NO_MEMORY());
  }
  for (lua_pushnil(lua); lua_next(lua, files); lua_pop(lua, 1)) {
    const char* text = luaL_checklstring(lua, -1, &size);
    FK_TRY(fk_files_add(&g->rendered, luaL_checkstring(lua, -2), text, size));
  }
  return FK_OK;
}

static fk_status generate(fk_lua_call call, fk_sources* sources) {
  generation g = {.overrides = call.overrides, .sources = sources};
  call.read_results = read_sources;
  call.output = &g;
  fk_status status = fk_lua_run(&call);
  if (!status) status = gather_sources(&g.rendered, read_rendered_or_built_in, &g, &sources->files);
  fk_files_free(&g.rendered);
  return status;
}

typedef struct spec_input {
  const fk_bytes* spec;
  const char *origin, *target;
} spec_input;

static int push_spec(lua_State* lua, const void* input) {
  const spec_input* in = input;
  lua_pushlstring(lua, in->spec->data, in->spec->size);
  lua_pushstring(lua, in->origin);
  lua_pushstring(lua, in->target);
  return 3;
}

fk_status fk_sources_from_spec(const char* overrides, const fk_bytes* spec, const char* origin, const char* target,
                               fk_sources* sources) {
  if (spec->size > 1 << 20) return FK_FAIL(FK_INVALID, "%s: a spec has at most 1 MiB", origin);
  const spec_input input = {spec, origin, target};
  return generate((fk_lua_call){overrides, "from_spec", push_spec, .input = &input}, sources);
}

fk_status fk_sources_from_name(const char* overrides, const char* variant, fk_sources* sources) {
  return generate((fk_lua_call){overrides, "from_name", fk_lua_push_text, .input = variant}, sources);
}

static int push_facts(lua_State* lua, const void* input) {
  const fk_facts* facts = input;
  lua_newtable(lua);
  for (int fact = 0; fact < FK_PLAN_FACT_COUNT; fact++) {
    const char* name = fk_value_name(fact, facts->value[fact]);
    if (name) {
      lua_pushstring(lua, name);
    } else {
      lua_pushinteger(lua, facts->value[fact]);
    }
    lua_setfield(lua, -2, fk_fact_name(fact));
  }
  return 1;
}

fk_status fk_sources_from_facts(const char* overrides, const fk_facts* facts, fk_sources* sources) {
  if (facts->variant) return fk_sources_from_name(overrides, facts->variant, sources);
  return generate((fk_lua_call){overrides, "from_problem", push_facts, .input = facts}, sources);
}

fk_status fk_sources_from_folder(const char* folder, fk_sources* sources) {
  fk_files names = {0};
  fk_status status = fk_files_list(&names, folder, "", ".launch");
  if (!status && !names.count) {
    status = FK_FAIL(FK_INVALID, "%s holds no .launch file; give a folder that `flashkiln generate` wrote", folder);
  }
  if (!status) status = gather_sources(&names, fk_read_from_folder, folder, &sources->files);
  fk_files_free(&names);
  return status;
}

fk_status fk_sources_describe(const fk_sources* sources, fk_variants* variants) {
  *variants = (fk_variants){0};
  for (size_t i = 0; i < sources->files.count; i++) {
    const fk_entry* entry = &sources->files.entries[i];
    if (fk_is_descriptor(entry)) FK_TRY(fk_variants_add(variants, entry->bytes.data, entry->bytes.size, entry->path));
  }
  return FK_OK;
}

void fk_sources_free(fk_sources* sources) {
  fk_files_free(&sources->files);
  for (size_t i = 0; i < sources->notice_count; i++) fk_bytes_free(&sources->notices[i]);
  free(sources->notices);
  *sources = (fk_sources){0};
}
