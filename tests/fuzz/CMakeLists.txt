# A project of its own, for scripts/fuzz: it needs clang, and compiles only the parsers.
cmake_minimum_required(VERSION 3.24)
project(nybble_fuzz LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
set(NYBBLE_CUDA OFF)
include(../../cmake/dependencies.cmake)

set(src ${PROJECT_SOURCE_DIR}/../../src)
file(GLOB sources CONFIGURE_DEPENDS
  ${src}/core/*.cpp ${src}/format/*.cpp ${src}/text/*.cpp
  ${src}/models/*config*.cpp ${src}/remote/round.cpp
  ${src}/compress/engine_rules.cpp ${src}/compress/quantization_config.cpp
  ${src}/games/game.cpp ${src}/games/level.cpp ${src}/games/observation.cpp
  ${src}/games/reply.cpp ${src}/games/world.cpp)
list(FILTER sources EXCLUDE REGEX "/(arena|host_memory|output_folder|pruning_record).cpp")

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_executable(fuzzer targets.cpp ${sources})
target_compile_features(fuzzer PRIVATE cxx_std_20)
target_include_directories(fuzzer PRIVATE ${src} ${NYBBLE_JSON_INCLUDE})
target_compile_definitions(fuzzer PRIVATE _GLIBCXX_ASSERTIONS)
target_compile_options(fuzzer PRIVATE -O1 -gline-tables-only -ffunction-sections ${sanitizers})
target_link_options(fuzzer PRIVATE ${sanitizers} -Wl,--gc-sections)
set_target_properties(fuzzer PROPERTIES CXX_SCAN_FOR_MODULES OFF)
