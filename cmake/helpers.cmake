# Gives TARGET an includable OUTPUT that holds the files which match the patterns under ROOT.
function(flashkiln_embed target output root)
  list(TRANSFORM ARGN PREPEND "${root}/" OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE "${root}" ${patterns})
  list(TRANSFORM files PREPEND "${root}/" OUTPUT_VARIABLE sources)
  list(JOIN files "|" joined)
  set(script "${PROJECT_SOURCE_DIR}/cmake/embed.cmake")
  set(path "${CMAKE_CURRENT_BINARY_DIR}/${output}")
  add_custom_command(
    OUTPUT "${path}"
    COMMAND "${CMAKE_COMMAND}" "-DROOT=${root}" "-DFILES=${joined}" "-DOUTPUT=${path}" -P "${script}"
    DEPENDS ${sources} "${script}"
    VERBATIM)
  target_sources(${target} PRIVATE "${path}")
  target_include_directories(${target} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
endfunction()

# A shared library that exports the public functions and nothing else, not even Lua's.
function(flashkiln_shared_library target)
  add_library(${target} SHARED)
  target_link_libraries(${target} PRIVATE ${ARGN})
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/runtime/include>")
  if(NOT SKBUILD) # a wheel cannot hold links
    set_target_properties(${target} PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR})
  endif()
  target_link_options(${target} PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map"
                      "LINKER:--no-undefined" "LINKER:--as-needed" "LINKER:--gc-sections")
endfunction()

# NAME_static, from object libraries and further arguments for the linker. All is linked into one object first, so that
# only the public functions stay global, and a program may have a Lua of its own.
function(flashkiln_static_library name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" "OBJECTS;LINK")
  list(TRANSFORM given_OBJECTS REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  set(whole "${CMAKE_CURRENT_BINARY_DIR}/${name}.o")
  add_custom_command(
    OUTPUT "${whole}"
    COMMAND "${CMAKE_C_COMPILER}" -r -nostdlib -o "${whole}" ${objects} ${given_LINK}
    COMMAND "${CMAKE_OBJCOPY}" --localize-hidden --wildcard "--keep-global-symbol=fk_*" "${whole}"
    DEPENDS ${given_OBJECTS} ${objects}
    COMMAND_EXPAND_LISTS VERBATIM)
  add_library(${name}_static STATIC "${whole}")
  set_target_properties(${name}_static PROPERTIES OUTPUT_NAME ${name} LINKER_LANGUAGE C
                        ARCHIVE_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
  target_link_libraries(${name}_static INTERFACE pthread ${CMAKE_DL_LIBS})
endfunction()
