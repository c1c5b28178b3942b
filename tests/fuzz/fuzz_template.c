// Translates a template. Its Lua must keep the lines, and text with no Lua in it must come out as it went in.
#include <lauxlib.h>

#include "fuzz.h"
#include "template.h"

static size_t count_lines(const char* text) {
  size_t lines = 0;
  for (; *text; text++) lines += *text == '\n' || !text[1];
  return lines;
}

static int emit(lua_State* lua) {
  fk_buffer_print(lua_touserdata(lua, lua_upvalueindex(1)), "%s", lua_tostring(lua, 1));
  return 0;
}

static void require_unchanged(const fk_bytes* text, const fk_bytes* chunk) {
  fk_buffer rendered = {0};
  lua_State* lua = luaL_newstate();
  REQUIRE(luaL_loadbufferx(lua, chunk->data, chunk->size, "=template", "t") == LUA_OK);
  lua_pushlightuserdata(lua, &rendered);
  lua_pushcclosure(lua, emit, 1);
  REQUIRE(lua_pcall(lua, 1, 0, 0) == LUA_OK);
  REQUIRE(!*text->data || (rendered.bytes.data && strncmp(rendered.bytes.data, text->data, strlen(text->data)) == 0));
  lua_close(lua);
  fk_bytes_free(&rendered.bytes);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fk_bytes text, chunk = {0};
  REQUIRE(fk_bytes_copy(data, size, &text) == FK_OK);
  if (fk_template_translate(text.data, "input", &chunk) == FK_OK) {
    REQUIRE(!*text.data || count_lines(chunk.data) == count_lines(text.data));
    if (!strpbrk(text.data, "%\r") && !strstr(text.data, "${")) require_unchanged(&text, &chunk);
  }
  fk_bytes_free(&chunk);
  fk_bytes_free(&text);
  return 0;
}
