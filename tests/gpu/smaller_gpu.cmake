# Makes the library treat the GPU as the smaller one of KILN_SMALLER_GPU. The linker sends the library's calls of these
# functions to smaller_gpu_cuda.cpp, so the library needs no code for it, and other libraries still see the real GPU.
if(NOT kiln_with_cuda OR NOT KILN_SMALLER_GPU MATCHES "^[0-9]+,[0-9]+,[0-9]+$")
  message(FATAL_ERROR "KILN_SMALLER_GPU is '${KILN_SMALLER_GPU}', but needs a build with CUDA, and must give the compute "
    "capability, the multiprocessors and a block's KiB of shared memory, as in 75,40,64")
endif()
add_library(kiln_smaller_gpu OBJECT ${CMAKE_CURRENT_LIST_DIR}/smaller_gpu_cuda.cpp)
target_compile_definitions(kiln_smaller_gpu PRIVATE KILN_SMALLER_GPU=${KILN_SMALLER_GPU}
  KILN_BUILD_CACHE="${PROJECT_BINARY_DIR}/nvrtc-cache")
target_link_libraries(kiln_smaller_gpu PRIVATE kiln_options)
target_link_libraries(kiln PRIVATE kiln_smaller_gpu)
target_compile_definitions(kiln INTERFACE KILN_AS_SMALLER_GPU)
target_link_options(kiln PRIVATE LINKER:--wrap=dlsym,--wrap=cudaGetDeviceProperties,--wrap=cudaGetDeviceProperties_v2)
string(APPEND kiln_cuda_summary ", as on the smaller GPU ${KILN_SMALLER_GPU}")
