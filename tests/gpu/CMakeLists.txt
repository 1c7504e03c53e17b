# The program that sanitize.sh runs. It holds the library's objects, so that the linker can send their calls of these
# functions to launches_cuda.cpp.
set(wrapped __cudaRegisterFunction cudaLaunchKernel cudaLaunchKernelExC cublasLtMatmul cudnnBackendExecute)
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
set(sources main.cpp launches_cuda.cpp layer_cases.cpp sample_cases.cpp step_cases.cpp)
kiln_join_sources(sources gpu_kernels)
add_executable(gpu_kernels EXCLUDE_FROM_ALL ${sources})
target_include_directories(gpu_kernels PRIVATE . ${PROJECT_SOURCE_DIR}/check ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(gpu_kernels PRIVATE ${layers} kiln_options)
target_link_options(gpu_kernels PRIVATE $<TARGET_PROPERTY:kiln,LINK_OPTIONS> ${wrapped})
set_property(TARGET gpu_kernels PROPERTY BUILD_RPATH ${kiln_cuda_rpath})

if(NOT TARGET kiln_smaller_gpu) # Nothing links it in this build, but the linter needs its flags.
  add_library(kiln_smaller_gpu OBJECT EXCLUDE_FROM_ALL smaller_gpu_cuda.cpp)
  target_compile_definitions(kiln_smaller_gpu PRIVATE KILN_SMALLER_GPU=75,40,64 KILN_BUILD_CACHE="")
  target_link_libraries(kiln_smaller_gpu PRIVATE kiln_options)
endif()
