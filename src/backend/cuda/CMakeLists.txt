nybble_library(backend/cuda nybble_core)
target_link_libraries(nybble_backend_cuda PRIVATE CUDA::cudart_static)
