# Settles KILN_CUDA and KILN_CUDNN. Gives:
#   kiln_with_cuda, kiln_with_cudnn   what was decided
#   kiln_cuda                         a target with the definitions and libraries; empty without CUDA
#   kiln_cuda_rpath                   where those libraries are at run time
#   kiln_cuda_summary                 the decision in words

# Reads an AUTO/ON/OFF option in any of CMake's spellings.
function(kiln_read_switch option result)
  set_property(CACHE ${option} PROPERTY STRINGS AUTO ON OFF)
  string(TOUPPER "${${option}}" value)
  if(value MATCHES "^(ON|TRUE|YES|1)$")
    set(value ON)
  elseif(value MATCHES "^(OFF|FALSE|NO|0)$")
    set(value OFF)
  elseif(NOT value STREQUAL "AUTO")
    message(FATAL_ERROR "${option} is '${${option}}', but must be AUTO, ON or OFF")
  endif()
  set(${result} ${value} PARENT_SCOPE)
endfunction()

# The compute capabilities of this machine's GPUs, as 90 for 9.0, less those too old for kiln.
function(kiln_find_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listing RESULT_VARIABLE status ERROR_QUIET TIMEOUT 60)
  set(architectures "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${listing}")
    foreach(capability IN LISTS capabilities)
      if(capability VERSION_GREATER_EQUAL 7.5)
        string(REPLACE "." "" number ${capability})
        list(APPEND architectures ${number})
      endif()
    endforeach()
    list(REMOVE_DUPLICATES architectures)
  endif()
  set(${result} "${architectures}" PARENT_SCOPE)
endfunction()

# A validator for find_program: nvcc has C++20 since version 12, and nvcc_check.h says what is wrong with 12.0.
function(kiln_is_recent_nvcc result program)
  execute_process(COMMAND ${program} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
    set(${result} FALSE PARENT_SCOPE)
  elseif(banner MATCHES "release 12\\.0")
    execute_process(COMMAND ${program} -std=c++20 -x cu -c -o ${PROJECT_BINARY_DIR}/nvcc_check.o
      ${PROJECT_SOURCE_DIR}/core/include/kiln/detail/nvcc_check.h RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
    if(NOT status EQUAL 0)
      message(NOTICE "kiln: passing over ${program}, since nvcc 12.0 miscompiles designated initializers")
      set(${result} FALSE PARENT_SCOPE)
    endif()
  endif()
endfunction()

# A validator for find_path: kiln calls functions that cuDNN has had since version 9.
function(kiln_is_recent_cudnn result folder)
  set(definition "")
  if(EXISTS ${folder}/cudnn_version.h)
    file(STRINGS ${folder}/cudnn_version.h definition REGEX "^#define CUDNN_MAJOR ")
  endif()
  if(NOT definition MATCHES "([0-9]+)" OR CMAKE_MATCH_1 LESS 9)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

add_library(kiln_cuda INTERFACE)
set(kiln_with_cuda OFF)
set(kiln_with_cudnn OFF)
set(kiln_cuda_rpath "")
kiln_read_switch(KILN_CUDA kiln_cuda_wanted)
kiln_read_switch(KILN_CUDNN kiln_cudnn_wanted)

if(NOT kiln_cuda_wanted)
  set(kiln_cuda_summary "no CUDA (KILN_CUDA is OFF)")
  return()
endif()

kiln_find_gpus(kiln_gpus)
if(kiln_cuda_wanted STREQUAL "AUTO" AND NOT kiln_gpus)
  set(kiln_cuda_summary "no CUDA (no GPU of compute capability 7.5 or more; KILN_CUDA=ON builds it anyway)")
  return()
endif()

# The toolkit's installer does not put nvcc on the PATH.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_program(kiln_nvcc nvcc NO_CACHE VALIDATOR kiln_is_recent_nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT
    PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda /opt/cuda PATH_SUFFIXES bin)
  if(kiln_nvcc)
    set(CMAKE_CUDA_COMPILER ${kiln_nvcc} CACHE FILEPATH "CUDA compiler" FORCE)
  elseif(kiln_cuda_wanted STREQUAL "AUTO")
    set(kiln_cuda_summary "no CUDA (there is a GPU, but no nvcc of version 12.1 or later)")
    return()
  else()
    message(FATAL_ERROR "KILN_CUDA is ON, but no nvcc of version 12.1 or later was found: "
      "put it on the PATH or set CMAKE_CUDA_COMPILER")
  endif()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)
  set(kiln_nvcc ${CMAKE_CUDA_COMPILER})
  if(NOT kiln_nvcc)
    separate_arguments(kiln_nvcc NATIVE_COMMAND "$ENV{CUDACXX}")
  endif()
  execute_process(COMMAND ${kiln_nvcc} --list-gpu-code OUTPUT_VARIABLE kiln_nvcc_codes ERROR_QUIET)
  kiln_choose_architectures(CMAKE_CUDA_ARCHITECTURES "${kiln_gpus}" "${kiln_nvcc_codes}" ${KILN_CPU})
endif()

enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)
set(kiln_with_cuda ON)
list(JOIN CMAKE_CUDA_ARCHITECTURES " " kiln_cuda_summary)
string(PREPEND kiln_cuda_summary "CUDA ${CUDAToolkit_VERSION} for ")

# Never libcuda: the runtime opens the driver when first used, so a program also starts where there is none.
target_compile_definitions(kiln_cuda INTERFACE KILN_WITH_CUDA)
target_link_libraries(kiln_cuda INTERFACE CUDA::cudart_static CUDA::cublasLt)
cmake_path(GET CUDA_cublasLt_LIBRARY PARENT_PATH kiln_cuda_rpath)

if(kiln_cudnn_wanted)
  find_path(KILN_CUDNN_INCLUDE_DIR cudnn.h VALIDATOR kiln_is_recent_cudnn
    HINTS ${CUDNN_ROOT} ENV CUDNN_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
  find_library(KILN_CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 HINTS ${CUDNN_ROOT} ENV CUDNN_ROOT ${kiln_cuda_rpath}
    PATH_SUFFIXES lib lib64)
  if(KILN_CUDNN_INCLUDE_DIR AND KILN_CUDNN_LIBRARY)
    set(kiln_with_cudnn ON)
  elseif(NOT kiln_cudnn_wanted STREQUAL "AUTO")
    message(FATAL_ERROR "KILN_CUDNN is ON, but no cuDNN of version 9 or later was found: "
      "set CUDNN_ROOT to the folder that holds include/cudnn.h")
  endif()
endif()

if(kiln_with_cudnn)
  target_compile_definitions(kiln_cuda INTERFACE KILN_WITH_CUDNN)
  target_include_directories(kiln_cuda SYSTEM INTERFACE ${KILN_CUDNN_INCLUDE_DIR})
  target_link_libraries(kiln_cuda INTERFACE ${KILN_CUDNN_LIBRARY})
  cmake_path(GET KILN_CUDNN_LIBRARY PARENT_PATH kiln_cudnn_folder)
  list(APPEND kiln_cuda_rpath ${kiln_cudnn_folder})
  string(APPEND kiln_cuda_summary ", with cuDNN")
else()
  string(APPEND kiln_cuda_summary ", without cuDNN")
endif()

# The usual place comes last, for binaries that are copied to a machine whose toolkit is elsewhere than this one's.
list(APPEND kiln_cuda_rpath /usr/local/cuda/lib64)
list(REMOVE_DUPLICATES kiln_cuda_rpath)
