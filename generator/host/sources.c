// Asks the generator's Lua for the source of variants, and gathers the headers that the source includes.
#include "sources.h"

#include <stdlib.h>
#include <string.h>

#include "lua_host.h"
#include "resources.h"
#include "tuning.h"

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

static void push_request(lua_State* lua, const fk_generator* generator) {
  lua_newtable(lua);
  fk_lua_set_text(lua, "target", generator->target);
  lua_pushboolean(lua, generator->candidates);
  lua_setfield(lua, -2, "candidates");
  lua_newtable(lua);
  for (size_t i = 0; generator->tuning && i < generator->tuning->count; i++) {
    const fk_table_row* row = &generator->tuning->rows[i];
    lua_newtable(lua);
    fk_lua_set_text(lua, "name", row->variant);
    fk_lua_set_integer(lua, "capability", row->facts.value[FK_FACT_device_capability]);
    lua_rawseti(lua, -2, (lua_Integer)i + 1);
  }
  lua_setfield(lua, -2, "tuned");
}

typedef struct spec_input {
  const fk_generator* generator;
  fk_text text;
  const char* origin;
} spec_input;

static int push_spec(lua_State* lua, const void* input) {
  const spec_input* in = input;
  push_request(lua, in->generator);
  lua_pushlstring(lua, in->text.at, (size_t)fk_text_length(in->text));
  lua_pushstring(lua, in->origin);
  return 3;
}

fk_status fk_sources_from_spec(const fk_generator* generator, const fk_bytes* spec, const char* origin,
                               fk_sources* sources) {
  spec_input input = {.generator = generator, .origin = origin};
  FK_TRY(fk_text_open(spec->data, spec->size, FK_MAX_SPEC_MIB, origin, &input.text));
  return generate((fk_lua_call){generator->overrides, "from_spec", push_spec, &input, .device = generator->device},
                  sources);
}

typedef struct facts_input {
  const fk_generator* generator;
  const fk_facts* problems;
  size_t count;
  const fk_table_row* rows;  // the rows that the problems come from, or NULL
} facts_input;

// Pushes a table of the facts by name, and the variant's name if there is one.
static void push_fact_values(lua_State* lua, const fk_facts* facts, const char* variant) {
  lua_newtable(lua);
  fk_lua_set_text(lua, "variant", variant);
  for (int fact = 0; fact < FK_PLAN_FACT_COUNT; fact++) {
    const char* name = fk_value_name(fact, facts->value[fact]);
    if (name) fk_lua_set_text(lua, fk_fact_name(fact), name);
    if (!name) fk_lua_set_integer(lua, fk_fact_name(fact), facts->value[fact]);
  }
}

static int push_facts(lua_State* lua, const void* input) {
  const facts_input* in = input;
  push_request(lua, in->generator);
  lua_newtable(lua);
  for (size_t i = 0; i < in->count; i++) {
    const fk_facts* facts = &in->problems[i];
    push_fact_values(lua, facts, facts->variant);
    fk_lua_set_text(lua, "graph", facts->graph);
    lua_pushboolean(lua, in->rows && in->rows[i].is_recorded);
    lua_setfield(lua, -2, "is_recorded");
    lua_rawseti(lua, -2, (lua_Integer)i + 1);
  }
  return 2;
}

static fk_status generate_facts(facts_input in, fk_sources* sources) {
  return generate((fk_lua_call){in.generator->overrides, "from_facts", push_facts, &in, .device = in.generator->device},
                  sources);
}

fk_status fk_sources_from_facts(const fk_generator* generator, const fk_facts* problems, size_t count,
                                fk_sources* sources) {
  return generate_facts((facts_input){generator, problems, count, NULL}, sources);
}

// Orders rows while ignoring the facts in `sizes`, since rows that differ only in those generate the same variants.
static int compare_kinds(const void* first, const void* second) {
  static const int sizes[] = {FK_FACT_heads,  FK_FACT_kv_heads,    FK_FACT_batch,        FK_FACT_q_len,
                              FK_FACT_kv_len, FK_FACT_window_left, FK_FACT_window_right, FK_FACT_causal_offset};
  fk_table_row a = *(const fk_table_row*)first;
  const fk_table_row* b = second;
  for (size_t i = 0; i < FK_COUNT(sizes); i++) a.facts.value[sizes[i]] = b->facts.value[sizes[i]];
  return strcmp(a.variant, b->variant) ? strcmp(a.variant, b->variant) : fk_row_compare(&a, b);
}

// A record may have tens of thousands of rows but few kinds, and Lua gets one row of each.
fk_status fk_sources_from_rows(const fk_generator* generator, const fk_table* problems, fk_sources* sources) {
  fk_table kinds = {0};
  fk_facts* facts = calloc(problems->count + 1, sizeof *facts);
  const fk_status joined = facts ? fk_table_join(&kinds, problems) : FK_NO_MEMORY();
  if (kinds.count) qsort(kinds.rows, kinds.count, sizeof *kinds.rows, compare_kinds);
  size_t count = 0;
  for (size_t i = 0; !joined && i < kinds.count; i++) {
    if (count && compare_kinds(&kinds.rows[count - 1], &kinds.rows[i]) == 0) continue;
    const fk_table_row* row = memmove(&kinds.rows[count], &kinds.rows[i], sizeof *row);
    facts[count] = row->facts;
    facts[count++].variant = *row->variant ? row->variant : NULL;
  }
  const fk_status status =
      joined ? joined : generate_facts((facts_input){generator, facts, count, kinds.rows}, sources);
  fk_table_free(&kinds);
  free(facts);
  return status;
}

fk_status fk_sources_from_folder(const char* folder, fk_sources* sources) {
  fk_files names = {0};
  fk_status status = fk_files_list(&names, folder, "", ".launch");
  if (!status && !names.count) {
    status = FK_FAIL(FK_INVALID, "%s holds no .launch file; give a folder that `flashkiln generate` wrote", folder);
  }
  if (!status) status = gather_sources(&names, fk_read_from_folder, folder, &sources->files);
  if (!status) status = fk_files_list(&names, folder, "", FK_ROWS_FILE);
  if (!status && fk_files_find(&names, FK_ROWS_FILE)) {
    status = fk_files_gather(&sources->files, FK_ROWS_FILE, fk_read_from_folder, folder);
  }
  fk_files_free(&names);
  return status;
}

fk_status fk_sources_add_rows(fk_sources* sources, const fk_table* tuning) {
  fk_table kept = {0};
  fk_bytes text = {0};
  const fk_entry* own = fk_files_find(&sources->files, FK_ROWS_FILE);
  fk_status status = own ? fk_table_parse(&kept, own->bytes.data, own->bytes.size, own->path, FK_BUNDLED) : FK_OK;
  fk_files_remove(&sources->files, FK_ROWS_FILE);
  for (size_t i = 0; !status && i < tuning->count; i++) {
    char path[FK_PATH_BYTES];
    status = fk_path(path, "%s.launch", tuning->rows[i].variant);
    if (!status && fk_files_find(&sources->files, path)) status = fk_table_add(&kept, &tuning->rows[i]);
  }
  if (!status && kept.count) status = fk_tuning_text(&kept, &text);
  if (!status && kept.count) status = fk_files_add(&sources->files, FK_ROWS_FILE, text.data, text.size);
  fk_bytes_free(&text);
  fk_table_free(&kept);
  return status;
}

fk_status fk_sources_describe(const fk_sources* sources, fk_bundle* described) {
  *described = (fk_bundle){0};
  for (size_t i = 0; i < sources->files.count; i++) {
    const fk_entry* entry = &sources->files.entries[i];
    if (!fk_is_descriptor(entry)) continue;
    FK_TRY(fk_variants_add(&described->variants, entry->bytes.data, entry->bytes.size, entry->path));
  }
  const fk_entry* rows = fk_files_find(&sources->files, FK_ROWS_FILE);
  return rows ? fk_table_parse(&described->tuning, rows->bytes.data, rows->bytes.size, rows->path, FK_BUNDLED) : FK_OK;
}

typedef struct standalone_input {
  const char* name;
  const fk_files* files;
  const fk_table* rows;
} standalone_input;

static int push_standalone(lua_State* lua, const void* input) {
  const standalone_input* in = input;
  lua_pushstring(lua, in->name);
  lua_newtable(lua);
  for (const fk_entry* file = in->files->entries; file < in->files->entries + in->files->count; file++) {
    fk_lua_set_text(lua, file->path, file->bytes.data);
  }
  lua_newtable(lua);
  for (size_t i = 0; i < in->rows->count; i++) {
    push_fact_values(lua, &in->rows->rows[i].facts, in->rows->rows[i].variant);
    lua_rawseti(lua, -2, (lua_Integer)i + 1);
  }
  return 3;
}

// Parsing the descriptors here spares the Lua from reporting their mistakes.
fk_status fk_sources_make_standalone(fk_sources* sources, const char* name) {
  fk_bundle described;
  generation g = {.sources = sources};
  const standalone_input input = {name, &sources->files, &described.tuning};
  fk_status status = fk_sources_describe(sources, &described);
  if (!status) status = fk_lua_run(&(fk_lua_call){NULL, "standalone", push_standalone, &input, read_sources, &g, 0});
  fk_bundle_free(&described);
  fk_files_free(&sources->files);
  sources->files = g.rendered;
  return status;
}

void fk_sources_free(fk_sources* sources) {
  fk_files_free(&sources->files);
  for (size_t i = 0; i < sources->notice_count; i++) fk_bytes_free(&sources->notices[i]);
  free(sources->notices);
  *sources = (fk_sources){0};
}
