# CMake knows nvcc's flag for C++20 only from version 3.25.2.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

nybble_library(backend/cuda nybble_core)
target_link_libraries(nybble_backend_cuda PRIVATE CUDA::cudart_static)
target_compile_options(nybble_backend_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda --expt-relaxed-constexpr>)

# Hopper's own instructions exist in no other architecture, so its kernels are built for it alone,
# and chosen at run time.
file(GLOB sources CONFIGURE_DEPENDS hopper/*.cpp hopper/*.cu)
add_library(nybble_hopper OBJECT ${sources})
set_target_properties(nybble_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_link_libraries(nybble_hopper PRIVATE nybble_core CUDA::cudart_static)
target_compile_options(nybble_hopper PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda --expt-relaxed-constexpr>
  $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a$<COMMA>code=sm_90a>)
nybble_compile_options(nybble_hopper)
target_sources(nybble_backend_cuda PRIVATE $<TARGET_OBJECTS:nybble_hopper>)
