# Flags for all of the project's own C++. Contraction is off because a fused multiply-add chosen
# by the compiler in one loop and not in another would break bit-for-bit agreement.
function(nybble_compile_options target)
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off>)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # GCC 12 sees overlapping copies in std::string's own code.
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>)
  endif()
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${NYBBLE_WERROR})
endfunction()

# nybble_library(<folder> <dependency>...): the static library nybble_<folder>, from the sources
# directly in that folder of src/.
function(nybble_library folder)
  string(REPLACE "/" "_" target "nybble_${folder}")
  set(root ${PROJECT_SOURCE_DIR}/src)
  file(GLOB sources CONFIGURE_DEPENDS ${root}/${folder}/*.cpp ${root}/${folder}/*.cu)
  add_library(${target} STATIC ${sources})
  target_include_directories(${target} PUBLIC
    $<BUILD_INTERFACE:${root}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/nybble>)
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${NYBBLE_JSON_INCLUDE}>)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_link_libraries(${target} PUBLIC ${ARGN})
  nybble_compile_options(${target})
  set_property(GLOBAL APPEND PROPERTY NYBBLE_LIBRARIES ${target})
endfunction()
