find_package(GTest REQUIRED)

# One executable for each folder of src/, from the folder of the same name here.
foreach(folder core format backend ops models engine train compress games)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    continue()
  endif()
  add_executable(${folder}_test ${sources})
  target_include_directories(${folder}_test PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${folder}_test PRIVATE nybble_${folder} GTest::gtest_main)
  nybble_compile_options(${folder}_test)
  add_test(NAME ${folder} COMMAND ${folder}_test)
endforeach()
