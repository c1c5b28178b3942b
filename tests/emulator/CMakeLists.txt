enable_language(CXX)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(flashkiln_emulator SHARED ${sources})
set_target_properties(flashkiln_emulator PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF CXX_VISIBILITY_PRESET hidden)
target_compile_definitions(flashkiln_emulator PRIVATE "HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\"")
# The build id is what tells the JIT's cache that the emulator has changed.
target_link_options(flashkiln_emulator PRIVATE "LINKER:--build-id" "LINKER:-Bsymbolic")
target_link_libraries(flashkiln_emulator PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
flashkiln_embed(flashkiln_emulator embedded_headers.inc "${CMAKE_CURRENT_SOURCE_DIR}/include" *.h)

# The PTX interpreter is an archive, so that a test can link it with one of the emulator's files altered.
add_library(ptx_interpreter STATIC interpreter/main.cpp interpreter/program.cpp $<TARGET_OBJECTS:flashkiln_emulator>)
set_target_properties(ptx_interpreter PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF
                                                 ARCHIVE_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
