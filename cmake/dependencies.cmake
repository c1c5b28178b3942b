# Lua 5.4, linked statically, and the xxHash header. build.sh installs them under build/deps if the system cannot.
list(APPEND CMAKE_PREFIX_PATH "${PROJECT_BINARY_DIR}/deps/usr")
find_package(Threads REQUIRED)
find_path(LUA_INCLUDE_DIR lua.h PATH_SUFFIXES lua5.4 lua-5.4 lua54)
find_library(LUA_LIBRARY NAMES liblua5.4.a liblua-5.4.a liblua54.a liblua.a)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(LUA_INCLUDE_DIR)
  file(STRINGS "${LUA_INCLUDE_DIR}/lua.h" lua_is_54 REGEX "LUA_VERSION_NUM[ \t]+504")
endif()
if(NOT lua_is_54 OR NOT LUA_LIBRARY OR NOT XXHASH_INCLUDE_DIR)
  message(FATAL_ERROR "flashkiln needs Lua 5.4 with its static library, and xxhash.h. "
                      "Run ./build.sh, or install liblua5.4-dev and libxxhash-dev.")
endif()

# Debian's Lua keeps one header in a folder for each architecture.
find_path(LUA_ARCHITECTURE_INCLUDE_DIR lua5.4-deb-multiarch.h)
set(lua_include_dirs "${LUA_INCLUDE_DIR}")
if(LUA_ARCHITECTURE_INCLUDE_DIR)
  list(APPEND lua_include_dirs "${LUA_ARCHITECTURE_INCLUDE_DIR}")
endif()
