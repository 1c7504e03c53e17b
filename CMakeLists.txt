cmake_minimum_required(VERSION 3.25...4.1)
project(kiln VERSION 0.1.0 DESCRIPTION "A small C++20 and CUDA tensor framework with autograd" LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(kiln_default_cpu native)
  set(kiln_default_mpi AUTO)
else()
  set(kiln_default_cpu portable) # a wheel, or another project's program, may be run on another machine
  set(kiln_default_mpi OFF)
endif()

set(KILN_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (where there are both nvcc and a GPU)")
set(KILN_CUDNN AUTO CACHE STRING "Use cuDNN in a CUDA build: ON, OFF, or AUTO (where it is found)")
set(KILN_MPI ${kiln_default_mpi} CACHE STRING "Use MPI in kiln::distributed: ON, OFF, or AUTO (where it is found)")
set(KILN_NCCL AUTO CACHE STRING "Use NCCL in a build with CUDA and MPI: ON, OFF, or AUTO (where it is found)")
set(KILN_CPU ${kiln_default_cpu} CACHE STRING "The processors to build for: native, portable, or a value for -march")
option(KILN_WERROR "Treat compiler warnings as errors" OFF)
option(KILN_QUICK_BUILD "Optimise little but the CPU kernels: for checking, not for timing" OFF)
option(KILN_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(KILN_KERNEL_TESTS_ONLY "Build only the tests of CPU kernels, and optimise those kernels fully" OFF)
option(KILN_FUZZ "Among the tests, build the fuzz targets with libFuzzer (clang only)" OFF)
option(KILN_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(KILN_BENCH "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(KILN_PYTHON "Build the Python module" OFF)
option(KILN_INSTALL "Add kiln's install rules" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Release, RelWithDebInfo or Debug" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  include(cmake/ccache.cmake)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  set(CMAKE_BUILD_RPATH_USE_ORIGIN ON) # bin/ and lib/ can be copied to another machine together
elseif(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release) # for kiln's own folders only: unoptimised kernels are of no use to the parent
endif()

if(KILN_INSTALL)
  include(GNUInstallDirs)
endif()
include(cmake/cuda.cmake)
include(cmake/embed.cmake)
include(cmake/flags.cmake)
include(cmake/precompile.cmake)
include(cmake/unity.cmake)
include(cmake/layers.cmake)
include(third_party/dependencies.cmake)

# Shared, because a static link would drop the ops, which register themselves and which nothing else names.
add_library(kiln SHARED)
add_library(kiln::kiln ALIAS kiln)
set_target_properties(kiln PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  BUILD_WITH_INSTALL_RPATH ON)
set_property(TARGET kiln APPEND PROPERTY INSTALL_RPATH ${kiln_cuda_rpath})
kiln_carry_libraries(kiln)
# Calls within the library go straight to its own functions, and never to a program's copy of an inline one.
target_link_options(kiln PRIVATE LINKER:-Bsymbolic-functions)
target_compile_features(kiln PUBLIC cxx_std_20)
target_compile_options(kiln INTERFACE "$<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:${kiln_nvcc_flags}>")
kiln_publish_headers(include)

# The tests have the linker wrap calls to the allocator, which it can do only between files.
set_source_files_properties(core/src/allocator.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
kiln_layer(core USES ${CMAKE_DL_LIBS})
kiln_layer(autograd ABOVE core)
kiln_layer(ops KERNELS ABOVE autograd USES Eigen3::Eigen)
kiln_embed_device_headers(kiln_ops)
if(KILN_QUICK_BUILD) # the compiler's CPU kernel is optimised as those of ops are
  set_source_files_properties(compiler/src/formula/blocks.cpp compiler/src/formula/interpreter.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
    SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS $<IF:$<BOOL:${KILN_KERNEL_TESTS_ONLY}>,-O3,-O2>)
endif()
kiln_layer(compiler ABOVE ops)
kiln_layer(io ABOVE ops USES kiln_libzip kiln_image_libraries kiln_event_libraries ZLIB::ZLIB nlohmann_json::nlohmann_json)
target_link_libraries(kiln_io PRIVATE $<TARGET_NAME_IF_EXISTS:kiln_onnx_proto>)
kiln_layer(nn ABOVE io)
kiln_layer(inspect ABOVE nn USES nlohmann_json::nlohmann_json)
kiln_layer(check ABOVE compiler nn)
kiln_layer(exporter ABOVE compiler nn)

if(NOT SKBUILD AND NOT KILN_KERNEL_TESTS_ONLY) # neither the Python package nor those tests use it
  add_subdirectory(distributed)
endif()
if(KILN_INSTALL)
  include(cmake/package.cmake)
endif()
if(KILN_PYTHON)
  add_subdirectory(python)
endif()
if(KILN_EXAMPLES)
  add_subdirectory(examples)
endif()
if(KILN_BENCH)
  add_subdirectory(bench)
endif()
if(KILN_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

message(STATUS "kiln ${PROJECT_VERSION}: CPU ${kiln_cpu_flag}; ${kiln_cuda_summary}${kiln_distributed_summary}")
