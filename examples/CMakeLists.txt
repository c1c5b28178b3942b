add_executable(example_from_bundle from_bundle.c)
target_link_libraries(example_from_bundle PRIVATE flashkiln)

add_executable(example_from_jit from_jit.c)
target_link_libraries(example_from_jit PRIVATE flashkiln_jit)

add_executable(example_serve serve.c)
target_link_libraries(example_serve PRIVATE flashkiln_jit ${CMAKE_DL_LIBS} m)
