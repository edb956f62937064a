# scripts/sanitize has project() include this. Instrumented code is slow to compile, so only the
# kernels are optimized, and the rest shares precompiled headers.
add_compile_options(-fsanitize=${NYBBLE_SANITIZERS} -fno-sanitize-recover=all -g1
  -fno-omit-frame-pointer)
add_link_options(-fsanitize=${NYBBLE_SANITIZERS})
if(NYBBLE_SANITIZERS MATCHES "address")
  add_compile_definitions(_GLIBCXX_ASSERTIONS)  # bounds within a vector's capacity, or a span
  # These three checks are much of the code to compile, and what they find mostly crashes anyway.
  add_compile_options(-fno-sanitize=null,vptr,pointer-overflow)
endif()

# Precompiles HEADERS for the first of TARGETS, and lends the result to the others.
function(nybble_share_headers)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" "TARGETS;HEADERS")
  list(POP_FRONT arg_TARGETS first)
  target_precompile_headers(${first} PRIVATE ${arg_HEADERS})
  foreach(target ${arg_TARGETS})
    target_precompile_headers(${target} REUSE_FROM ${first})
  endforeach()
endfunction()

function(nybble_tune_sanitized_targets)
  set(standard <algorithm> <atomic> <chrono> <cmath> <condition_variable> <deque> <filesystem>
    <fstream> <functional> <future> <map> <memory> <mutex> <numeric> <optional> <random> <ranges>
    <set> <span> <sstream> <thread> <unordered_map> <variant> <vector>)

  get_property(libraries GLOBAL PROPERTY NYBBLE_LIBRARIES)
  list(REMOVE_ITEM libraries nybble_backend_cpu)
  nybble_share_headers(TARGETS ${libraries} HEADERS ${standard})

  get_directory_property(tests DIRECTORY tests BUILDSYSTEM_TARGETS)
  list(REMOVE_ITEM tests backend_test)
  nybble_share_headers(TARGETS ${tests} HEADERS ${standard} <gmock/gmock.h>)
  # Its reference loops would take many minutes. The kernels that it calls are still checked.
  target_compile_options(backend_test PRIVATE -O2 -fno-sanitize=all)

  get_directory_property(kernels DIRECTORY src/backend/cpu BUILDSYSTEM_TARGETS)
  foreach(target ${kernels})
    target_compile_options(${target} PRIVATE -O1)
  endforeach()
  target_precompile_headers(nybble_backend_cpu PRIVATE ${standard})
endfunction()
cmake_language(DEFER CALL nybble_tune_sanitized_targets)
