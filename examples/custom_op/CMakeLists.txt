# Builds on its own against an installed kiln:  cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.25)
project(custom_op CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(kiln 0.2 CONFIG REQUIRED)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release) # the CPU kernels are compiled here
  endif()
endif()

set(sources ops.cpp)

# Only the hand-written kernel needs nvcc. -DCMAKE_CUDA_COMPILER=NOTFOUND leaves it out.
if(kiln_WITH_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
      set(CMAKE_CUDA_ARCHITECTURES 75) # with PTX, which every newer GPU can run
    endif()
    enable_language(CUDA)
    list(APPEND sources unit_rows.cu)
  endif()
endif()

add_library(custom_op_objects OBJECT ${sources})
set_target_properties(custom_op_objects PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_link_libraries(custom_op_objects PUBLIC kiln::kiln)

add_executable(custom_op main.cpp)
target_link_libraries(custom_op PRIVATE custom_op_objects)

add_library(custom_ops MODULE) # libcustom_ops.so, for load_library
target_link_libraries(custom_ops PRIVATE custom_op_objects)
