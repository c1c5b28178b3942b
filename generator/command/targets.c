// flashkiln targets, and the target records as C sees them.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "command.h"
#include "lua_host.h"

typedef struct target_list {
  fk_target* items;
  size_t count;
} target_list;

static void read_text(lua_State* lua, const char* field, char text[FK_NAME_BYTES]) {
  if (lua_getfield(lua, -1, field) != LUA_TSTRING) luaL_error(lua, "a target record needs '%s' as text", field);
  snprintf(text, FK_NAME_BYTES, "%s", lua_tostring(lua, -1));
  lua_pop(lua, 1);
}

static int64_t read_number(lua_State* lua, const char* field) {
  if (lua_getfield(lua, -1, field) != LUA_TNUMBER) luaL_error(lua, "a target record needs '%s' as a number", field);
  const int64_t number = lua_tointeger(lua, -1);
  lua_pop(lua, 1);
  return number;
}

static fk_status read_records(lua_State* lua, void* output) {
  target_list* targets = output;
  const int records = lua_gettop(lua) - 1;
  for (lua_Integer i = 1; lua_geti(lua, records, i) != LUA_TNIL; i++, lua_pop(lua, 1)) {
    fk_target* target = FK_PUSH(targets->items, targets->count);
    if (!target) return FK_NO_MEMORY();
    read_text(lua, "name", target->name);
    read_text(lua, "gpus", target->gpus);
    read_text(lua, "feature_list", target->feature_list);
    read_text(lua, "evidence", target->evidence);
    target->flops_per_cycle = read_number(lua, "flops_per_cycle");
#define X(field) target->device.field = read_number(lua, #field);
    FK_DEVICE_FACTS(X)
#undef X
  }
  return FK_OK;
}

// All the records, or the named one.
static fk_status read_targets(const char* overrides, const char* name, target_list* targets) {
  *targets = (target_list){0};
  return fk_lua_run(&(fk_lua_call){overrides, "targets", fk_lua_push_text, name, read_records, targets});
}

fk_status fk_target_find(const char* overrides, const char* name, fk_target* target) {
  target_list targets;
  const fk_status status = read_targets(overrides, name, &targets);
  if (!status && targets.count) *target = targets.items[0];
  free(targets.items);
  return status;
}

void fk_device_name(const fk_device* device, char name[FK_NAME_BYTES]) {
  if (device->driver->cuDeviceGetName(name, FK_NAME_BYTES, device->handle)) snprintf(name, FK_NAME_BYTES, "a GPU");
}

fk_status fk_command_targets(const fk_options* options) {
  target_list targets;
  const fk_status status = read_targets(options->overrides, NULL, &targets);
  if (!status) printf("%-11s %-28s %-11s %-52s %s\n", "target", "GPUs", "shared KiB", "features", "verified");
  for (size_t i = 0; !status && i < targets.count; i++) {
    const fk_target* t = &targets.items[i];
    printf("%-11s %-28s %-11" PRId64 " %-52s %s\n", t->name, t->gpus, t->device.shared_bytes / 1024, t->feature_list,
           t->evidence);
  }
  free(targets.items);
  return status;
}
