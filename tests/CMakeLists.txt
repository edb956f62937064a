find_package(GTest REQUIRED)

# One executable for each folder of src/, from the folder of the same name here.
foreach(folder core format backend comm models engine remote train compress plan bench games text)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    continue()
  endif()
  add_executable(${folder}_test ${sources})
  target_include_directories(${folder}_test PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${folder}_test PRIVATE nybble_${folder} GTest::gmock GTest::gtest_main)
  if(folder MATCHES "models|engine|train|bench")
    target_link_libraries(${folder}_test PRIVATE nybble)  # these quantize and run whole models
  endif()
  nybble_compile_options(${folder}_test)
  if(NOT folder MATCHES "backend|compress")
    # Optimizing tests takes longer than running them, unless they hold reference loops.
    target_compile_options(${folder}_test PRIVATE -O0)
  endif()
  add_test(NAME ${folder} COMMAND ${folder}_test)
endforeach()

# scripts/fuzz links and runs these. Here they are only compiled, so that they stay up to date.
add_library(fuzz_targets OBJECT fuzz/targets.cpp)
target_link_libraries(fuzz_targets PRIVATE nybble_core)
nybble_compile_options(fuzz_targets)
target_compile_options(fuzz_targets PRIVATE -O0)

add_subdirectory(${PROJECT_SOURCE_DIR}/examples/cpp example)
nybble_compile_options(memorize)
add_dependencies(train_test memorize)
target_compile_definitions(train_test PRIVATE MEMORIZE="$<TARGET_FILE:memorize>")

if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME package COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR}
    -DCOMPILER=${CMAKE_CXX_COMPILER} -DFLAGS=${CMAKE_CXX_FLAGS} -DGENERATOR=${CMAKE_GENERATOR}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/package.cmake)
endif()
if(NYBBLE_WITH_CUDA)
  add_test(NAME architectures COMMAND ${CMAKE_COMMAND} -DBUILD=${PROJECT_BINARY_DIR}
    -DCOMPILER=${CMAKE_CXX_COMPILER} -DNVCC=${CMAKE_CUDA_COMPILER} -DGENERATOR=${CMAKE_GENERATOR}
    -DJSON=${NYBBLE_JSON_INCLUDE} -P ${CMAKE_CURRENT_SOURCE_DIR}/architectures.cmake)
endif()
