find_package(Threads REQUIRED)

if(NYBBLE_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python QUIET COMPONENTS Interpreter)
endif()

# A system copy of nlohmann_json comes first; the PyPI package is the fallback.
find_path(NYBBLE_JSON_INCLUDE nlohmann/json_fwd.hpp)
if(NOT NYBBLE_JSON_INCLUDE AND Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c [[
from importlib.metadata import files
print(next(f for f in files("nlohmann-json") if f.name == "json_fwd.hpp").locate().parent.parent)]]
    OUTPUT_VARIABLE json_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(NYBBLE_JSON_INCLUDE nlohmann/json_fwd.hpp HINTS ${json_hint})
endif()
if(NOT NYBBLE_JSON_INCLUDE)
  message(FATAL_ERROR "nlohmann_json was not found: install nlohmann-json3-dev or its equivalent, "
                      "or run `pip install nlohmann-json`")
endif()

# CMake itself reads this variable only if there is no value yet, and below there is a default.
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "GPUs to compile for")
endif()

set(NYBBLE_WITH_CUDA OFF)
if(NYBBLE_CUDA STREQUAL "AUTO")
  execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET)
  if(no_gpu EQUAL 0)
    include(CheckLanguage)
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
      set(NYBBLE_WITH_CUDA ON)
      set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "GPUs to compile for")
    endif()
  endif()
elseif(NYBBLE_CUDA)
  set(NYBBLE_WITH_CUDA ON)
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "GPUs to compile for")
endif()
if(NYBBLE_WITH_CUDA)
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
endif()
