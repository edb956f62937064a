# The C++ library, for find_package(nybble). Wheels hold only the component `python`.
include(CMakePackageConfigHelpers)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
get_property(libraries GLOBAL PROPERTY NYBBLE_LIBRARIES)

install(TARGETS nybble ${libraries} EXPORT nybble)
install(EXPORT nybble NAMESPACE nybble:: FILE nybbleTargets.cmake DESTINATION ${package_dir})
install(DIRECTORY src/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/nybble FILES_MATCHING PATTERN "*.h")
# Its types are in the library's signatures, so programs must see the version that it was built with.
install(DIRECTORY ${NYBBLE_JSON_INCLUDE}/nlohmann/
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/nybble/nlohmann)

file(CONFIGURE OUTPUT nybbleConfig.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
if(@NYBBLE_WITH_CUDA@)
  find_dependency(CUDAToolkit)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/nybbleTargets.cmake)
]])
write_basic_package_version_file(nybbleConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/nybbleConfig.cmake ${PROJECT_BINARY_DIR}/nybbleConfigVersion.cmake
        DESTINATION ${package_dir})
