# The package is plain Python over the C interface, so one copy serves every Python version.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.py py.typed)
foreach(source IN LISTS sources)
  configure_file("${source}" "${PROJECT_BINARY_DIR}/python/${source}" COPYONLY)
endforeach()

if(SKBUILD) # which copies the package itself
  install(FILES _flashkiln_native.py DESTINATION "${SKBUILD_PLATLIB_DIR}")
endif()
