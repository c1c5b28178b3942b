# flashkiln_embed_bundle(<target> NAME <identifier> SPEC <file> [OPTIONS <flag>...] [DEPENDS <file>...])
#
# Builds the spec into a bundle, and links its bytes into the target, where "<identifier>.h" declares <identifier> and
# <identifier>_size. OPTIONS go to `flashkiln build`. A cross-build sets FLASHKILN_COMMAND to the host's command.
function(flashkiln_embed_bundle target)
  cmake_parse_arguments(PARSE_ARGV 1 bundle "" "NAME;SPEC" "OPTIONS;DEPENDS")
  get_filename_component(spec "${bundle_SPEC}" ABSOLUTE)
  if(NOT TARGET "${target}")
    message(FATAL_ERROR "flashkiln_embed_bundle: there is no target '${target}'")
  elseif(DEFINED bundle_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "flashkiln_embed_bundle: unknown arguments: ${bundle_UNPARSED_ARGUMENTS}")
  elseif(NOT "${bundle_NAME}" MATCHES "^[A-Za-z_][A-Za-z0-9_]*$")
    message(FATAL_ERROR "flashkiln_embed_bundle: NAME is '${bundle_NAME}', but must be a C identifier")
  elseif(NOT DEFINED bundle_SPEC)
    message(FATAL_ERROR "flashkiln_embed_bundle: SPEC is missing")
  endif()
  if(NOT FLASHKILN_COMMAND)
    set(FLASHKILN_COMMAND "$<TARGET_FILE:flashkiln::command>")
  endif()

  set(folder "${CMAKE_CURRENT_BINARY_DIR}/flashkiln_bundles/${target}")
  set(bundle "${folder}/${bundle_NAME}.fkb")
  add_custom_command(
    OUTPUT "${bundle}"
    COMMAND "${FLASHKILN_COMMAND}" build "${spec}" -o "${bundle}" ${bundle_OPTIONS}
    DEPENDS "${spec}" "${FLASHKILN_COMMAND}" ${bundle_DEPENDS}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Building the bundle ${bundle_NAME} from ${bundle_SPEC}"
    VERBATIM)

  if(CMAKE_C_COMPILER_LOADED)
    set(source "${folder}/${bundle_NAME}.c")
  else()
    set(source "${folder}/${bundle_NAME}.cpp")
  endif()
  configure_file("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/bundle.c.in" "${source}" @ONLY)
  configure_file("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/bundle.h.in" "${folder}/${bundle_NAME}.h" @ONLY)
  # Link-time optimisation does not see the symbols that assembly defines.
  set_source_files_properties("${source}" PROPERTIES OBJECT_DEPENDS "${bundle}" COMPILE_OPTIONS -fno-lto)
  target_sources(${target} PRIVATE "${source}" "${bundle}")
  target_include_directories(${target} PRIVATE "${folder}")
endfunction()
