# generated/ holds the kernels of specs/exemplars.lua, for reading and for review.
#   regenerate          writes them again
#   compile_generated   compiles them with nvcc, as they are, for the targets that it knows
set(generated "${PROJECT_SOURCE_DIR}/generated")
add_custom_target(regenerate COMMAND "${CMAKE_COMMAND}" -E env FLASHKILN_TUNING=0 $<TARGET_FILE:command>
                  generate "${PROJECT_SOURCE_DIR}/specs/exemplars.lua" -o "${generated}" --force
                  VERBATIM)

find_program(NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
if(NOT NVCC)
  return()
endif()
file(GLOB kernels CONFIGURE_DEPENDS RELATIVE "${generated}" "${generated}/*.cu")
file(GLOB_RECURSE headers "${generated}/*.cuh")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/cubins")
execute_process(COMMAND "${NVCC}" --list-gpu-code OUTPUT_VARIABLE known_targets)
set(cubins "")
foreach(kernel IN LISTS kernels)
  string(REGEX REPLACE "cu$" "launch" descriptor "${generated}/${kernel}")
  file(STRINGS "${descriptor}" target REGEX "^target ")
  string(REPLACE "target " "" target "${target}")
  string(REGEX REPLACE "a$" "" plain_target "${target}")
  if(NOT known_targets MATCHES "${plain_target}\n")
    continue()
  endif()
  set(cubin "${PROJECT_BINARY_DIR}/cubins/${kernel}bin")
  add_custom_command(
    OUTPUT "${cubin}"
    COMMAND "${NVCC}" -cubin "-arch=${target}" -Werror all-warnings -o "${cubin}" "${generated}/${kernel}"
    DEPENDS "${generated}/${kernel}" ${headers}
    VERBATIM)
  list(APPEND cubins "${cubin}")
endforeach()
add_custom_target(compile_generated DEPENDS ${cubins})
