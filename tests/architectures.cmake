# Configures the project afresh with CUDAARCHS set, and expects kernels for that GPU and no default one.
set(scratch ${BUILD}/tests/architectures)
file(REMOVE_RECURSE ${scratch})

set(ENV{CUDAARCHS} 89)
execute_process(
  COMMAND ${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/.. -B ${scratch} -G ${GENERATOR} -DNYBBLE_CUDA=ON
          -DCMAKE_CXX_COMPILER=${COMPILER} -DCMAKE_CUDA_COMPILER=${NVCC} -DNYBBLE_JSON_INCLUDE=${JSON}
  OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
file(READ ${scratch}/compile_commands.json commands)
if(NOT commands MATCHES "sm_89" OR commands MATCHES "sm_80")
  message(FATAL_ERROR "CUDAARCHS=89 did not choose the GPUs to compile for")
endif()
file(REMOVE_RECURSE ${scratch})
