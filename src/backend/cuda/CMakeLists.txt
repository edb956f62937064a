# CMake knows nvcc's flag for C++20 only from version 3.25.2.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

nybble_library(backend/cuda nybble_core)
target_link_libraries(nybble_backend_cuda PRIVATE CUDA::cudart_static)
target_compile_options(nybble_backend_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda --expt-relaxed-constexpr>)
