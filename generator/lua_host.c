#include "lua_host.h"

#include <lualib.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"
#include "resources.h"
#include "template.h"

enum { MAX_MEMORY_MIB = 192, MAX_MILLIONS_OF_STEPS = 100, STEPS_PER_HOOK = 10000 };

// What C holds while Lua may raise an error lives here, so that nothing leaks.
typedef struct host {
  const fk_lua_call* call;
  fk_status status, status_of_error;
  size_t memory;
  long steps;
  fk_bytes text, translated;
  fk_files names;
  fk_buffer rendered[16];  // one for each template that is open
  size_t open_templates;
} host;

static host* host_of(lua_State* lua) {
  void* h = NULL;
  lua_getallocf(lua, &h);
  return h;
}

static void* allocate(void* user, void* block, size_t old_size, size_t size) {
  host* h = user;
  const size_t others = h->memory - (block ? old_size : 0);
  if (size > ((size_t)MAX_MEMORY_MIB << 20) - others) return NULL;
  void* moved = NULL;
  if (size) {
    moved = realloc(block, size);
  } else {
    free(block);
  }
  if (moved || !size) h->memory = others + size;
  return moved;
}

static void count_steps(lua_State* lua, lua_Debug* event) {
  host* h = host_of(lua);
  h->steps += STEPS_PER_HOOK;
  if (h->steps <= MAX_MILLIONS_OF_STEPS * 1000000L) return;
  h->steps -= STEPS_PER_HOOK * 2L;  // enough to report the error
  lua_getinfo(lua, "Sl", event);
  lua_pushfstring(lua, "%s:%d: more than %d million steps; does a loop never end?", event->short_src,
                  event->currentline, MAX_MILLIONS_OF_STEPS);
  lua_error(lua);
}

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

// require(path without ".lua")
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

// host.render(path, globals) returns the template's output.
static int host_render(lua_State* lua) {
  host* h = host_of(lua);
  const char* path = luaL_checkstring(lua, 1);
  luaL_checktype(lua, 2, LUA_TTABLE);
  if (h->open_templates == FK_COUNT(h->rendered)) return luaL_error(lua, "templates nest too deeply at %s", path);
  fk_buffer* rendered = &h->rendered[h->open_templates++];
  load_resource(lua, path, true);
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
  raise_unless_ok(lua, fk_resource_list(h->call->overrides, luaL_checkstring(lua, 1), &h->names));
  lua_newtable(lua);
  for (size_t i = 0; i < h->names.count; i++) {
    lua_pushstring(lua, h->names.entries[i].path);
    lua_rawseti(lua, -2, (lua_Integer)i + 1);
  }
  return 1;
}

// host.line_of_call() returns the line from which the running Lua function was called.
static int host_line_of_call(lua_State* lua) {
  lua_Debug caller;
  lua_pushinteger(lua, lua_getstack(lua, 2, &caller) && lua_getinfo(lua, "l", &caller) ? caller.currentline : 0);
  return 1;
}

// host.native_capability() returns the first GPU's compute capability.
static int host_native_capability(lua_State* lua) {
  fk_device device;
  const fk_status status = fk_device_open(0, &device);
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
                                       {"line_of_call", host_line_of_call},
                                       {"native_capability", host_native_capability},
                                       {NULL, NULL}};
  luaL_newlib(lua, functions);
  lua_pushstring(lua, fk_environment("FLASHKILN_TARGET"));
  lua_setfield(lua, -2, "forced_target");
  lua_setglobal(lua, "host");
  lua_register(lua, "require", host_require);
}

static int run_protected(lua_State* lua) {
  host* h = host_of(lua);
  open_libraries(lua);
  lua_sethook(lua, count_steps, LUA_MASKCOUNT, STEPS_PER_HOOK);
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
  lua_State* lua = lua_newstate(allocate, &h);
  if (!lua) return FK_NO_MEMORY();
  lua_pushcfunction(lua, run_protected);
  if (lua_pcall(lua, 0, 0, 0) != LUA_OK) {
    const char* message = lua_type(lua, -1) == LUA_TSTRING ? lua_tostring(lua, -1) : "Lua raised an error with no text";
    h.status = fk_ends_with(message, "not enough memory")
                   ? FK_FAIL(FK_INVALID, "%s: Lua may use at most %d MiB", message, MAX_MEMORY_MIB)
                   : FK_FAIL(h.status_of_error, "%s", message);
  }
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
