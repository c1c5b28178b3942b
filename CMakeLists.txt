cmake_minimum_required(VERSION 3.18)
file(STRINGS runtime/include/flashkiln.h version REGEX "define FK_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(flashkiln VERSION ${version} LANGUAGES C)

option(FLASHKILN_DEVELOPER "Build the emulator, the tests, the examples and the benchmarks" ON)
option(FLASHKILN_WERROR "Treat warnings as errors" OFF)
set(FLASHKILN_SANITIZE "" CACHE STRING "Sanitizers for the C code, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON) # so that the build folder can be moved
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra $<$<BOOL:${FLASHKILN_WERROR}>:-Werror>)
if(FLASHKILN_SANITIZE) # not the emulator's C++, whose fibers switch stacks unannounced
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:-fsanitize=${FLASHKILN_SANITIZE};-fno-sanitize-recover=all;-g>")
  add_link_options("$<$<LINK_LANGUAGE:C>:-fsanitize=${FLASHKILN_SANITIZE}>")
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/helpers.cmake)

file(GLOB runtime_sources CONFIGURE_DEPENDS runtime/*.c)
add_library(runtime OBJECT ${runtime_sources})
target_include_directories(runtime PUBLIC runtime runtime/include)
target_include_directories(runtime SYSTEM PUBLIC "${XXHASH_INCLUDE_DIR}")
target_link_libraries(runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

file(GLOB generator_sources CONFIGURE_DEPENDS generator/*.c generator/host/*.c generator/compile/*.c
     generator/store/*.c)
add_library(generator OBJECT ${generator_sources})
target_include_directories(generator PUBLIC generator generator/host generator/compile generator/store)
target_include_directories(generator SYSTEM PUBLIC ${lua_include_dirs})
target_link_libraries(generator PUBLIC runtime "${LUA_LIBRARY}" m)
# Standalone folders copy parts of these; see generator/standalone/excerpt.lua.
set(standalone_sources args.* base.* catalog.h descriptor.* device.h dtypes.h expression.* facts.* flashkiln.h graph.h
                       plan.c problem.c quirks.c read*.* route.* select.* text.*)
list(TRANSFORM standalone_sources PREPEND runtime/)
flashkiln_embed(generator embedded_resources.inc "${PROJECT_SOURCE_DIR}"
                generator/lua/*.lua specs/dtypes.lua specs/features.lua specs/targets/*.lua specs/tuning/*.tsv
                templates/*.lua templates/*.cuh templates/*.in
                generator/standalone/*.lua generator/standalone/*.in ${standalone_sources})

file(GLOB check_sources CONFIGURE_DEPENDS generator/check/*.c)
add_library(check OBJECT ${check_sources})
target_include_directories(check PUBLIC generator/check)
target_link_libraries(check PUBLIC runtime generator m)

file(GLOB tune_sources CONFIGURE_DEPENDS generator/tune/*.c)
add_library(tune OBJECT ${tune_sources})
target_include_directories(tune PUBLIC generator/tune)
target_link_libraries(tune PUBLIC runtime generator check)

set(wrap_streams -Wl,--wrap=stdin,--wrap=stdout,--wrap=stderr) # see lua_streams.c
# With debugging information in this file, a partial link crashes GNU ld.
set_source_files_properties(generator/host/lua_streams.c PROPERTIES COMPILE_OPTIONS -g0)
flashkiln_shared_library(flashkiln runtime)
flashkiln_shared_library(flashkiln_jit runtime generator)
target_link_options(flashkiln_jit PRIVATE ${wrap_streams})
flashkiln_static_library(flashkiln OBJECTS runtime)
flashkiln_static_library(flashkiln_jit OBJECTS runtime generator LINK "${LUA_LIBRARY}" ${wrap_streams})
target_link_libraries(flashkiln_jit_static INTERFACE m)

file(GLOB command_sources CONFIGURE_DEPENDS generator/command/*.c)
add_executable(command ${command_sources})
set_target_properties(command PROPERTIES OUTPUT_NAME flashkiln)
target_link_libraries(command PRIVATE runtime generator check tune)

add_subdirectory(python)
include(cmake/package.cmake)
if(FLASHKILN_DEVELOPER)
  include(cmake/generated.cmake)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
endif()
