execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE nybble)
nybble_compile_options(_core)
set_property(SOURCE module.cpp PROPERTY COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}")

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION nybble)
else()
  # A plain CMake build leaves the extension in the source package, ready for PYTHONPATH=python.
  set(NYBBLE_EXTENSION_DIR ${PROJECT_SOURCE_DIR}/python/nybble CACHE PATH "Where _core goes")
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${NYBBLE_EXTENSION_DIR})
endif()
