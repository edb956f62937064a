cmake_minimum_required(VERSION 3.24)
project(memorize LANGUAGES CXX)

if(NOT TARGET nybble::nybble)
  find_package(nybble 0.1 REQUIRED)
endif()
add_executable(memorize memorize.cpp)
target_link_libraries(memorize PRIVATE nybble::nybble)
