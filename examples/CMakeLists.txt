add_executable(example_from_bundle from_bundle.c)
target_link_libraries(example_from_bundle PRIVATE flashkiln)

add_executable(example_from_jit from_jit.c)
target_link_libraries(example_from_jit PRIVATE flashkiln_jit)

add_executable(example_serve serve.c)
target_link_libraries(example_serve PRIVATE flashkiln_jit ${CMAKE_DL_LIBS} m)

# installed/ is a project of its own. This only compiles its source, with our warnings and for the linter.
set(bundle_NAME kernels)
configure_file(../cmake/package/bundle.h.in kernels.h @ONLY)
add_library(example_embedded OBJECT installed/embedded.c)
target_include_directories(example_embedded PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(example_embedded PRIVATE flashkiln)
