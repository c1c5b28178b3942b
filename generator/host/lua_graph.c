#include "lua_graph.h"

#include <stdlib.h>

#include "graph.h"

static void set_flag(lua_State* lua, const char* field, bool value) {
  lua_pushboolean(lua, value);
  lua_setfield(lua, -2, field);
}

static void push_input(lua_State* lua, const fk_graph_input* input, int index) {
  lua_newtable(lua);
  fk_lua_set_integer(lua, "index", index);
  fk_lua_set_text(lua, "name", input->name);
  fk_lua_set_text(lua, "dtype", fk_input_dtype_name(input->dtype));
  fk_lua_set_integer(lua, "axes", input->axes);
  set_flag(lua, "is_scalar", input->is_scalar);
  set_flag(lua, "is_learned", input->is_learned);
}

// `inputs` and `nodes` are the places of those lists on the stack.
static void push_node(lua_State* lua, const fk_node* node, int index, int inputs, int nodes) {
  static const char* const types[] = {"bool", "int", "float"};
  char uses[FK_OP_k + 2] = "";
  for (fk_operator argument = FK_OP_s; argument <= FK_OP_k; argument++) {
    if (node->uses >> argument & 1) uses[strlen(uses)] = *fk_operator_name(argument);
  }
  lua_newtable(lua);
  fk_lua_set_integer(lua, "index", index);
  fk_lua_set_text(lua, "op", fk_operator_name(node->op));
  fk_lua_set_text(lua, "type", types[node->type]);
  fk_lua_set_text(lua, "working_type", types[node->working_type]);
  fk_lua_set_text(lua, "uses", uses);
  fk_lua_set_integer(lua, "value", node->value);
  for (int i = 0; i < node->operand_count; i++) {
    lua_rawgeti(lua, nodes, node->operands[i] + 1);
    lua_rawseti(lua, -2, i + 1);
  }
  if (node->op != FK_OP_scalar && node->op != FK_OP_load) return;
  lua_rawgeti(lua, inputs, node->value + 1);
  lua_setfield(lua, -2, "input");
}

static void push_graph(lua_State* lua, const fk_graph* graph) {
  lua_newtable(lua);
  const int inputs = lua_gettop(lua), nodes = inputs + 1;
  lua_newtable(lua);
  for (int i = 0; i < graph->input_count; i++) push_input(lua, &graph->inputs[i], i), lua_rawseti(lua, inputs, i + 1);
  for (int i = 0; i < graph->node_count; i++) {
    push_node(lua, &graph->nodes[i], i, inputs, nodes), lua_rawseti(lua, nodes, i + 1);
  }
  lua_newtable(lua);
  fk_lua_set_integer(lua, "id", graph->id);
  fk_lua_set_text(lua, "name", graph->name);
  lua_pushvalue(lua, 1), lua_setfield(lua, -2, "text");
  lua_pushvalue(lua, inputs), lua_setfield(lua, -2, "inputs");
  lua_pushvalue(lua, nodes), lua_setfield(lua, -2, "nodes");
  lua_rawgeti(lua, nodes, graph->mask + 1), lua_setfield(lua, -2, "mask");
  lua_rawgeti(lua, nodes, graph->score + 1), lua_setfield(lua, -2, "score");
}

int fk_lua_read_graph(lua_State* lua) {
  size_t size = 0;
  const char* text = luaL_checklstring(lua, 1, &size);
  // Lua raises if it runs out of memory, so the graph moves into a block that Lua frees.
  fk_graph *kept = lua_newuserdatauv(lua, sizeof *kept, 0), *parsed = NULL;
  if (fk_graph_parse((fk_text){text, text + size}, &parsed)) {
    lua_pushnil(lua), lua_pushstring(lua, fk_last_error());
    return 2;
  }
  *kept = *parsed;
  free(parsed);
  push_graph(lua, kept);
  return 1;
}
