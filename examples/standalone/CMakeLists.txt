# A plain CUDA project, which holds flashkiln's kernels as source files of its own. It needs flashkiln only once:
#
#   flashkiln generate kernels.lua -o kernels --standalone
#   cmake -B out && cmake --build out && out/train_step
cmake_minimum_required(VERSION 3.18)
set(CMAKE_CUDA_ARCHITECTURES OFF) # because CMake before 3.26 cannot name sm_90a
project(standalone_example LANGUAGES CUDA)

file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cu)
add_executable(train_step train_step.cu ${kernels})
set_target_properties(train_step PROPERTIES CUDA_STANDARD 17)
target_compile_options(train_step PRIVATE -O2 -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a)
