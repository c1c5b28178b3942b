# What `cmake --install` and the wheel hold. The installed tree may be moved.
include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/flashkiln")
set(staging "${PROJECT_BINARY_DIR}/package")

set_target_properties(flashkiln PROPERTIES EXPORT_NAME runtime)
set_target_properties(flashkiln_static PROPERTIES EXPORT_NAME runtime_static)
set_target_properties(flashkiln_jit PROPERTIES EXPORT_NAME jit)
set_target_properties(flashkiln_jit_static PROPERTIES EXPORT_NAME jit_static)
install(TARGETS command flashkiln flashkiln_static flashkiln_jit flashkiln_jit_static EXPORT flashkiln
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(FILES runtime/include/flashkiln.h TYPE INCLUDE)

install(EXPORT flashkiln NAMESPACE flashkiln:: FILE flashkiln-targets.cmake DESTINATION "${package_dir}")
write_basic_package_version_file("${staging}/flashkiln-config-version.cmake" COMPATIBILITY SameMajorVersion)
install(FILES "${staging}/flashkiln-config-version.cmake" DESTINATION "${package_dir}")
install(DIRECTORY cmake/package/ DESTINATION "${package_dir}")

file(RELATIVE_PATH pc_to_include "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
function(install_pkg_config library description)
  configure_file(cmake/library.pc.in "${staging}/${library}.pc" @ONLY)
  install(FILES "${staging}/${library}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endfunction()
install_pkg_config(flashkiln "Runs attention kernels for NVIDIA GPUs from bundles")
install_pkg_config(flashkiln_jit "Generates, compiles and runs attention kernels for NVIDIA GPUs")
