# The package is plain Python over the C interface, so one copy serves every Python version.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" flashkiln/*.py flashkiln/py.typed)
foreach(source IN LISTS sources)
  configure_file("${source}" "${PROJECT_BINARY_DIR}/python/${source}" COPYONLY)
endforeach()
