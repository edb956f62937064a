# The C++ library, for find_package(nybble). Wheels hold only the extension.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/nybble)
get_property(libraries GLOBAL PROPERTY NYBBLE_LIBRARIES)

install(TARGETS nybble ${libraries} EXPORT nybble)
install(EXPORT nybble NAMESPACE nybble:: FILE nybbleTargets.cmake DESTINATION ${package_dir})
install(DIRECTORY src/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/nybble FILES_MATCHING PATTERN "*.h")

file(CONFIGURE OUTPUT nybbleConfig.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
if(@NYBBLE_WITH_CUDA@)
  find_dependency(CUDAToolkit)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/nybbleTargets.cmake)
]])
install(FILES ${PROJECT_BINARY_DIR}/nybbleConfig.cmake DESTINATION ${package_dir})
