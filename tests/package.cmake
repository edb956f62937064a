# Installs the library of the build in BUILD, moves it, and links examples/cpp to it as a project apart.
set(scratch ${BUILD}/tests/package)
file(REMOVE_RECURSE ${scratch})

function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
endfunction()

run(${CMAKE_COMMAND} --install ${BUILD} --component library --prefix ${scratch}/first)
file(RENAME ${scratch}/first ${scratch}/prefix)
run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/../examples/cpp -B ${scratch}/build -G ${GENERATOR}
    -DCMAKE_PREFIX_PATH=${scratch}/prefix -DCMAKE_CXX_COMPILER=${COMPILER}
    -DCMAKE_CXX_FLAGS=${FLAGS})
run(${CMAKE_COMMAND} --build ${scratch}/build)
run(${scratch}/build/memorize ${CMAKE_CURRENT_LIST_DIR}/fixtures/llama3-f16/model ${scratch}/adapter
    3 14 15)
if(NOT EXISTS ${scratch}/adapter/adapter_model.safetensors)
  message(FATAL_ERROR "the example wrote no adapter")
endif()
file(REMOVE_RECURSE ${scratch})
