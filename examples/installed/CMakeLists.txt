# A project of its own, which uses an installed flashkiln.
#
#   cmake -S examples/installed -B out -DCMAKE_PREFIX_PATH=PREFIX && cmake --build out && out/embedded
cmake_minimum_required(VERSION 3.18)
project(flashkiln_example LANGUAGES C)

find_package(flashkiln 0.1 REQUIRED)
set(GPU sm_90a CACHE STRING "The target to compile kernels for, or native")

# One file that holds its kernels, and needs only the driver.
add_executable(embedded embedded.c)
target_link_libraries(embedded PRIVATE flashkiln::runtime_static)
flashkiln_embed_bundle(embedded NAME kernels SPEC kernels.lua OPTIONS --target ${GPU})

# Compiles its kernels on first use.
add_executable(from_jit ../from_jit.c)
target_link_libraries(from_jit PRIVATE flashkiln::jit)
