// Creates a Lua state for each call into the generator, and implements `require` and the `host` functions.
#include "lua_host.h"

#include <lualib.h>
#include <string.h>

#include "device.h"
#include "lua_graph.h"
#include "lua_limits.h"
#include "names.h"
#include "resources.h"
#include "template.h"

// A Lua error unwinds past C frames, so whatever C allocates during a call is kept here, and freed afterwards.
typedef struct host {
  const fk_lua_call* call;
  fk_status status, status_of_error;
  fk_lua_limits limits;
  fk_bytes text, translated;
  fk_files names;
  fk_buffer rendered[16];  // the output of each template that is being rendered, outermost first
  size_t open_templates;
} host;

static host* host_of(lua_State* lua) { return *(host**)lua_getextraspace(lua); }

static void raise_unless_ok(lua_State* lua, fk_status status) {
  if (!status) return;
  host_of(lua)->status_of_error = status;
  lua_pushstring(lua, fk_last_error());
  lua_error(lua);
}

// Pushes the compiled resource. Only text is accepted, never bytecode.
static void load_resource(lua_State* lua, const char* path, bool is_template) {
  host* h = host_of(lua);
  const char* name = lua_pushfstring(lua, "@%s", path);
  fk_bytes_free(&h->text);
  fk_bytes_free(&h->translated);
  raise_unless_ok(lua, fk_resource_read(h->call->overrides, path, &h->text));
  if (is_template) raise_unless_ok(lua, fk_template_translate(h->text.data, path, &h->translated));
  const fk_bytes* chunk = is_template ? &h->translated : &h->text;
  if (luaL_loadbufferx(lua, chunk->data, chunk->size, name, "t") != LUA_OK) lua_error(lua);
  lua_remove(lua, -2);
}

// require(path) runs the resource at path + ".lua" once, and returns its result.
static int host_require(lua_State* lua) {
  const char* module = luaL_checkstring(lua, 1);
  luaL_getsubtable(lua, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
  const int loaded = lua_gettop(lua);
  if (lua_getfield(lua, loaded, module) != LUA_TNIL) return 1;
  load_resource(lua, lua_pushfstring(lua, "%s.lua", module), false);
  lua_call(lua, 0, 1);
  lua_pushvalue(lua, -1);
  lua_setfield(lua, loaded, module);
  return 1;
}

static int emit(lua_State* lua) {
  if (!lua_isstring(lua, 1)) return luaL_error(lua, "${...} is %s, not text or a number", luaL_typename(lua, 1));
  size_t size = 0;
  const char* text = lua_tolstring(lua, 1, &size);
  fk_buffer* rendered = lua_touserdata(lua, lua_upvalueindex(1));
  if (rendered->bytes.size + size > 1 << 24) return luaL_error(lua, "a template's output passed 16 MiB");
  fk_buffer_append(rendered, text, size);
  return 0;
}

// Pushes the compiled template. Some templates are rendered many times, so each is compiled once and kept.
static void load_template(lua_State* lua, const char* path) {
  luaL_getsubtable(lua, LUA_REGISTRYINDEX, "templates");
  if (lua_getfield(lua, -1, path) == LUA_TNIL) {
    lua_pop(lua, 1);
    load_resource(lua, path, true);
    lua_pushvalue(lua, -1);
    lua_setfield(lua, -3, path);
  }
  lua_remove(lua, -2);
}

// host.render(path, globals) returns the template's output.
static int host_render(lua_State* lua) {
  host* h = host_of(lua);
  const char* path = luaL_checkstring(lua, 1);
  luaL_checktype(lua, 2, LUA_TTABLE);
  if (h->open_templates == FK_COUNT(h->rendered)) return luaL_error(lua, "templates nest too deeply at %s", path);
  fk_buffer* rendered = &h->rendered[h->open_templates++];
  load_template(lua, path);
  lua_pushvalue(lua, 2);
  lua_setupvalue(lua, -2, 1);
  lua_pushlightuserdata(lua, rendered);
  lua_pushcclosure(lua, emit, 1);
  lua_call(lua, 1, 0);
  fk_bytes_free(&h->text);
  raise_unless_ok(lua, fk_buffer_finish(rendered, &h->text));
  h->open_templates--;
  lua_pushlstring(lua, h->text.data, h->text.size);
  return 1;
}

// host.list(folder) returns the sorted paths of the resources in it.
static int host_list(lua_State* lua) {
  host* h = host_of(lua);
  fk_files_free(&h->names);
  raise_unless_ok(lua, fk_resource_list(h->call->overrides, luaL_checkstring(lua, 1), ".lua", &h->names));
  lua_newtable(lua);
  for (size_t i = 0; i < h->names.count; i++) {
    lua_pushstring(lua, h->names.entries[i].path);
    lua_rawseti(lua, -2, (lua_Integer)i + 1);
  }
  return 1;
}

static int push_text(lua_State* lua, const char* origin) {
  const fk_bytes* bytes = &host_of(lua)->text;
  fk_text text;
  raise_unless_ok(lua, fk_text_open(bytes->data, bytes->size, FK_MAX_SPEC_MIB, origin, &text));
  lua_pushlstring(lua, text.at, (size_t)fk_text_length(text));
  return 1;
}

// host.read_resource(path) and host.read_file(path) return the text.
static int host_read_resource(lua_State* lua) {
  host* h = host_of(lua);
  const char* path = luaL_checkstring(lua, 1);
  fk_bytes_free(&h->text);
  raise_unless_ok(lua, fk_resource_read(h->call->overrides, path, &h->text));
  return push_text(lua, path);
}

static int host_read_file(lua_State* lua) {
  host* h = host_of(lua);
  const char* path = luaL_checkstring(lua, 1);
  fk_bytes_free(&h->text);
  raise_unless_ok(lua, fk_file_read(path, FK_MAX_SPEC_MIB, &h->text));
  return push_text(lua, path);
}

// host.find_name(what, given, known, unlisted) returns the known name, or nil and a message.
static int host_find_name(lua_State* lua) {
  fk_names names = {luaL_checkstring(lua, 1), NULL, (size_t)luaL_len(lua, 3), (size_t)luaL_checkinteger(lua, 4)};
  size_t size = 0, index = 0;
  const char* given = luaL_checklstring(lua, 2, &size);
  const char** items = lua_newuserdatauv(lua, names.count * sizeof *items, 0);
  for (size_t i = 0; i < names.count; i++, lua_pop(lua, 1)) {
    luaL_argcheck(lua, lua_geti(lua, 3, (lua_Integer)i + 1) == LUA_TSTRING, 3, "names must be text");
    items[i] = lua_tostring(lua, -1);  // the table keeps it alive
  }
  names.items = items;
  const bool found = fk_name_find(&names, (fk_text){given, given + size}, &index) == FK_OK;
  lua_pushstring(lua, found ? items[index] : NULL);
  lua_pushstring(lua, found ? NULL : fk_last_error());
  return 2;
}

// host.line_of_call() returns the line from which the running Lua function was called.
static int host_line_of_call(lua_State* lua) {
  lua_Debug caller;
  lua_pushinteger(lua, lua_getstack(lua, 2, &caller) && lua_getinfo(lua, "l", &caller) ? caller.currentline : 0);
  return 1;
}

// host.native_capability() returns the GPU's compute capability.
static int host_native_capability(lua_State* lua) {
  fk_device device;
  const fk_status status = fk_device_open(host_of(lua)->call->device, &device);
  raise_unless_ok(lua, status ? FK_FAIL(status, "the target 'native' needs a GPU, but %s", fk_last_error()) : FK_OK);
  lua_pushinteger(lua, device.capability);
  return 1;
}

static void open_libraries(lua_State* lua) {
  static const luaL_Reg libraries[] = {
      {LUA_GNAME, luaopen_base}, {"string", luaopen_string}, {"table", luaopen_table}, {"math", luaopen_math}};
  for (size_t i = 0; i < FK_COUNT(libraries); i++) luaL_requiref(lua, libraries[i].name, libraries[i].func, 1);
  if (luaL_dostring(lua, "dofile, loadfile, print, warn, string.dump, math.random, math.randomseed = nil")) {
    lua_error(lua);
  }
  static const luaL_Reg functions[] = {{"render", host_render},
                                       {"list", host_list},
                                       {"read_resource", host_read_resource},
                                       {"read_file", host_read_file},
                                       {"find_name", host_find_name},
                                       {"read_graph", fk_lua_read_graph},
                                       {"confine", fk_lua_confine},
                                       {"check_limits", fk_lua_check_limits},
                                       {"line_of_call", host_line_of_call},
                                       {"native_capability", host_native_capability},
                                       {NULL, NULL}};
  luaL_newlib(lua, functions);
  fk_lua_set_text(lua, "forced_target", fk_environment("FLASHKILN_TARGET"));
  lua_setglobal(lua, "host");
  lua_register(lua, "require", host_require);
}

static int run_protected(lua_State* lua) {
  host* h = host_of(lua);
  open_libraries(lua);
  lua_getglobal(lua, "require");
  lua_pushstring(lua, "generator/lua/main");
  lua_call(lua, 1, 1);
  lua_getfield(lua, -1, h->call->function);
  lua_call(lua, h->call->push_arguments(lua, h->call->input), 2);
  h->status = lua_isnil(lua, -2) ? FK_FAIL(FK_UNSUPPORTED, "%s", luaL_checkstring(lua, -1))
                                 : h->call->read_results(lua, h->call->output);
  return 0;
}

fk_status fk_lua_run(const fk_lua_call* call) {
  host h = {.call = call, .status_of_error = FK_INVALID};
  lua_State* lua = fk_lua_new_state(&h.limits);
  if (!lua) return FK_NO_MEMORY();
  *(host**)lua_getextraspace(lua) = &h;
  lua_pushcfunction(lua, run_protected);
  if (lua_pcall(lua, 0, 0, 0) != LUA_OK) h.status = fk_lua_failure(lua, h.status_of_error);
  lua_close(lua);
  fk_bytes_free(&h.text);
  fk_bytes_free(&h.translated);
  fk_files_free(&h.names);
  for (size_t i = 0; i < FK_COUNT(h.rendered); i++) fk_bytes_free(&h.rendered[i].bytes);
  return h.status;
}

int fk_lua_push_text(lua_State* lua, const void* text) {
  lua_pushstring(lua, text);
  return 1;
}

void fk_lua_set_text(lua_State* lua, const char* field, const char* text) {
  lua_pushstring(lua, text);
  lua_setfield(lua, -2, field);
}

void fk_lua_set_integer(lua_State* lua, const char* field, int64_t value) {
  lua_pushinteger(lua, value);
  lua_setfield(lua, -2, field);
}
