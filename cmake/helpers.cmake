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
  target_include_directories(${target} PUBLIC "${PROJECT_SOURCE_DIR}/runtime/include")
  target_link_options(${target} PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map"
                      "LINKER:--no-undefined" "LINKER:--as-needed" "LINKER:--gc-sections")
endfunction()
