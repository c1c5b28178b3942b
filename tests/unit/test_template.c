#include <lauxlib.h>
#include <lualib.h>

#include "template.h"
#include "unit.h"

static void assert_renders(const char* template, const char* expected) {
  fk_bytes chunk;
  assert_ok(fk_template_translate(template, "t.in", &chunk));
  lua_State* lua = luaL_newstate();
  luaL_openlibs(lua);
  assert_false(luaL_dostring(lua,
                             "return function(chunk) local out = {}"
                             "  local ok, failure = pcall(load(chunk, '@t.in'), function(x) out[#out + 1] = x end)"
                             "  return ok and table.concat(out) or failure end"));
  lua_pushstring(lua, chunk.data);
  lua_call(lua, 1, 1);
  assert_string_equal(lua_tostring(lua, -1), expected);
  lua_close(lua);
  fk_bytes_free(&chunk);
}

TEST(text_passes_through) { assert_renders("a \"b\" \\n %d $x {y}\r\n\n  % z", "a \"b\" \\n %d $x {y}\n\n  % z\n"); }

TEST(marked_lines_are_lua) { assert_renders("% for i = 1, 2 do -- twice\nrow ${i * 2};\n% end\n", "row 2;\nrow 4;\n"); }

TEST(an_expression_may_hold_braces) { assert_renders("${#{1, 2, 3}}${'}'}${\"\\\"}\"}", "3}\"}\n"); }

TEST(errors_point_at_the_template) {
  fk_bytes chunk;
  assert_renders("one\n% local x = 1\n${error('here')}\n", "t.in:3: here");
  assert_fails(fk_template_translate("one\n${two\n}", "t.in", &chunk), FK_INVALID, "t.in:2: '${' has no closing");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(text_passes_through),
      cmocka_unit_test(marked_lines_are_lua),
      cmocka_unit_test(an_expression_may_hold_braces),
      cmocka_unit_test(errors_point_at_the_template),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
