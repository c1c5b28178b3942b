# find_package(flashkiln) gives flashkiln::runtime and ::jit, each also with _static; ::command; and
# flashkiln_embed_bundle().
include("${CMAKE_CURRENT_LIST_DIR}/flashkiln-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/embed_bundle.cmake")
