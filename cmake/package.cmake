# The package for find_package(kiln CONFIG). Every dependency is private to the shared library, so the exported
# target is the whole of the package: there is nothing else for it to find.
include(CMakePackageConfigHelpers)

set(kiln_package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)
install(TARGETS kiln EXPORT kiln-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT kiln-targets NAMESPACE kiln:: DESTINATION ${kiln_package_folder})

configure_file(${CMAKE_CURRENT_LIST_DIR}/kiln-config.cmake.in package/kiln-config.cmake @ONLY)
write_basic_package_version_file(package/kiln-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${kiln_package_folder})
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/kiln)
