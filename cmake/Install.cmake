# The shared library, what `cmake --install` copies, and the Debian package.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# These objects hold the public functions that no other object calls. The rest come from the archives.
add_library(liblockstep SHARED $<TARGET_OBJECTS:ls_engine> $<TARGET_OBJECTS:ls_hub>
  $<TARGET_OBJECTS:ls_chat> $<TARGET_OBJECTS:ls_text>)
target_link_libraries(liblockstep PRIVATE ls_engine ls_placement ls_cuda ls_nccl)
ls_shareable(ls_cuda ls_nccl)
target_link_options(liblockstep PRIVATE
  "LINKER:--no-undefined,--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map")
target_include_directories(liblockstep INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# Callers allocate the structures, so the minor version is part of the binary interface.
set_target_properties(liblockstep PROPERTIES OUTPUT_NAME lockstep EXPORT_NAME lockstep
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# Libraries outside the system's folders, as in a conda environment, are found where they were linked.
set_target_properties(lockstep liblockstep PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/lockstep)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
  OUTPUT_VARIABLE from_libraries_to_headers)
configure_file(${CMAKE_CURRENT_LIST_DIR}/lockstep.pc.in lockstep.pc @ONLY)
write_basic_package_version_file(lockstep-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS lockstep)
install(PROGRAMS launch/sweep TYPE BIN RENAME lockstep-sweep)
install(TARGETS liblockstep EXPORT lockstep-targets)
install(EXPORT lockstep-targets NAMESPACE lockstep:: DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_LIST_DIR}/lockstep-config.cmake
  ${PROJECT_BINARY_DIR}/lockstep-config-version.cmake DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/lockstep.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(DIRECTORY include/lockstep TYPE INCLUDE)
install(FILES ${PROJECT_BINARY_DIR}/lockstep.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES README.md CHANGELOG.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)

configure_file(${CMAKE_CURRENT_LIST_DIR}/package.cmake.in package.cmake @ONLY)
set(CPACK_PROJECT_CONFIG_FILE ${PROJECT_BINARY_DIR}/package.cmake)
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Lockstep project")
set(CPACK_PACKAGE_DESCRIPTION "The lockstep program, and liblockstep with its headers.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "ca-certificates, openmpi-bin, libopenblas0 | liblapack.so.3")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS libopenmpi-dev)
include(CPack)
