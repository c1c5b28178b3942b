# Each program exports the stand-in for the CUDA runtime to the standalone library that it loads.
add_executable(test_same_launches same_launches.c cudart.c)
add_executable(test_same_bits "${PROJECT_SOURCE_DIR}/benchmarks/standalone.c" cudart.c)
foreach(program IN ITEMS test_same_launches test_same_bits)
  set_target_properties(${program} PROPERTIES ENABLE_EXPORTS ON)
  target_include_directories(${program} PRIVATE "${PROJECT_SOURCE_DIR}/benchmarks")
  target_link_libraries(${program} PRIVATE runtime generator check)
endforeach()
