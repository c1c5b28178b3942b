// Shows Lua a graph of users' functions, so that the runtime's parser is the only one.
#pragma once

#include "lua_host.h"

// host.read_graph(text) returns a graph, or nil and why the text is none. A graph is a table like fk_graph, with names
// in place of enums. Its nodes and inputs are lists, a node's operands and input are their tables, and each has the
// `index`, from 0, that it has in C. A node's `uses` is a string of the letters s, b, h, q and k.
int fk_lua_read_graph(lua_State* lua);
