# What configuring chooses for GPUs and versions of nvcc that this machine need not have.
cmake_minimum_required(VERSION 3.25)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/cuda_architectures.cmake)

set(cuda_12_0 "sm_50\nsm_75\nsm_80\nsm_86\nsm_87\nsm_89\nsm_90\n")
set(cuda_12_8 "${cuda_12_0}sm_100\nsm_101\nsm_120\n")

function(expect gpus nvcc cpu wanted)
  kiln_choose_architectures(chosen "${gpus}" "${${nvcc}}" ${cpu})
  if(NOT chosen STREQUAL wanted)
    message(SEND_ERROR "GPUs '${gpus}', ${nvcc} and ${cpu} give '${chosen}', not '${wanted}'")
  endif()
endfunction()

expect("86;75" cuda_12_0 native "86-real;75-real")
expect(120 cuda_12_8 native 120-real)
expect(120 cuda_12_0 native 90-virtual)
expect(103 cuda_12_8 native 101-virtual)
expect("" cuda_12_0 native "75-real;80-real;90")
expect(90 cuda_12_0 portable "75-real;80-real;90")
expect(120 cuda_12_0 portable "75-real;80-real;90")
expect(120 cuda_12_8 portable "75-real;80-real;90;120-real")
