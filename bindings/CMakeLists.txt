execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE nybble)
nybble_compile_options(_core)
set_property(SOURCE module.cpp PROPERTY COMPILE_DEFINITIONS NYBBLE_VERSION="${PROJECT_VERSION}")

# The process that runs an emulator. It is kept beside the extension.
add_executable(nybble-nes-host ${PROJECT_SOURCE_DIR}/src/games/nes_host/main.cpp)
target_link_libraries(nybble-nes-host PRIVATE nybble_core ${CMAKE_DL_LIBS})
nybble_compile_options(nybble-nes-host)
add_dependencies(_core nybble-nes-host)

if(SKBUILD)
  install(TARGETS _core nybble-nes-host DESTINATION nybble COMPONENT python)
else()
  # A plain CMake build leaves the extension in the source package, ready for PYTHONPATH=python.
  set(NYBBLE_EXTENSION_DIR ${PROJECT_SOURCE_DIR}/python/nybble CACHE PATH "Where _core goes")
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${NYBBLE_EXTENSION_DIR})
  set_target_properties(nybble-nes-host PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${NYBBLE_EXTENSION_DIR})
endif()
