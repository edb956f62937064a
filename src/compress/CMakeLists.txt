nybble_library(compress nybble_engine)
# It changes no result, and lets loops that compare floats be vectorized.
target_compile_options(nybble_compress PRIVATE -fno-trapping-math)

# Compiles vector/ as the CPU back end's kernels of that instruction set are compiled.
foreach(name portable avx2 avx512)
  set(kernels nybble_backend_cpu_${name})
  if(NOT TARGET ${kernels})
    continue()
  endif()
  set(target nybble_compress_${name})
  file(GLOB sources CONFIGURE_DEPENDS vector/*.cpp)
  add_library(${target} OBJECT ${sources})
  foreach(property INCLUDE_DIRECTORIES COMPILE_DEFINITIONS COMPILE_OPTIONS COMPILE_WARNING_AS_ERROR)
    get_target_property(value ${kernels} ${property})
    set_property(TARGET ${target} PROPERTY ${property} ${value})
  endforeach()
  target_sources(nybble_compress PRIVATE $<TARGET_OBJECTS:${target}>)
endforeach()
# Its inputs differ between instruction sets anyway, so it may fuse products with sums.
set_property(SOURCE vector/feedback_kernels.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=fast)
if(TARGET nybble_compress_avx2)
  target_compile_definitions(nybble_compress PRIVATE NYBBLE_X86)
endif()
