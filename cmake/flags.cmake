# How kiln's own code is compiled. Gives two targets, neither of which reaches a user's program:
#   kiln_warnings   for everything in this project
#   kiln_options    for the library: the warnings, the processor, OpenMP and CUDA
# and, in a quick build, kiln_light_optimisation for the layers that have no kernels.

# What <kiln/kernel.h> needs of nvcc, and so what kiln::kiln passes on to a user's .cu files. The standard is a flag:
# CMake 3.25.1 does not know cuda_std_20, and later ones refuse it in a parent project that has not enabled CUDA.
set(kiln_nvcc_flags --expt-relaxed-constexpr --extended-lambda -std=c++20)

unset(CMAKE_CXX_STANDARD) # a parent project's choice, which would also be handed to nvcc
unset(CMAKE_CUDA_STANDARD)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

function(kiln_add_flags target language)
  target_compile_options(${target} INTERFACE "$<$<COMPILE_LANGUAGE:${language}>:${ARGN}>")
endfunction()

add_library(kiln_warnings INTERFACE)
# psabi: wide vectors pass only between kiln's own functions, which are all compiled alike.
kiln_add_flags(kiln_warnings CXX -Wall -Wextra -Wshadow -Wno-psabi)
kiln_add_flags(kiln_warnings CUDA -Xcompiler=-Wall,-Wextra)
if(KILN_WERROR)
  kiln_add_flags(kiln_warnings CXX -Werror)
  kiln_add_flags(kiln_warnings CUDA --Werror=all-warnings -Xcompiler=-Werror)
endif()
if(kiln_with_cuda AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13) # it takes some variables in nested braces for unused
  kiln_add_flags(kiln_warnings CUDA --diag-suppress=177)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # g++ 12 reports these inside its own std::string and AVX-512 headers.
  kiln_add_flags(kiln_warnings CXX -Wno-restrict -Wno-maybe-uninitialized)
  if(NOT CMAKE_DISABLE_PRECOMPILE_HEADERS) # and this one once they are precompiled
    kiln_add_flags(kiln_warnings CXX -Wno-stringop-overflow)
  endif()
elseif(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Later ones take the reference that `define_op({...})` returns for one to its argument.
  kiln_add_flags(kiln_warnings CXX -Wno-dangling-reference)
  kiln_add_flags(kiln_warnings CUDA -Xcompiler=-Wno-dangling-reference)
endif()

if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  # `omp simd` is a hint: under a sanitizer, or for some dtypes, a loop stays scalar and is as right.
  kiln_add_flags(kiln_warnings CXX -Wno-pass-failed)
  include(CheckCXXSourceCompiles)
  check_cxx_source_compiles("#include <version>\nstatic_assert(_GLIBCXX_RELEASE < 13, \"\");\nint main() {}"
    KILN_HAS_LIBSTDCXX_12)
  if(KILN_HAS_LIBSTDCXX_12) # whose std::stable_sort calls a function that it has deprecated
    kiln_add_flags(kiln_warnings CXX -Wno-deprecated-declarations)
  endif()
endif()

string(TOLOWER "${CMAKE_SYSTEM_PROCESSOR}" kiln_processor)
if(KILN_CPU STREQUAL "native" AND kiln_processor MATCHES "^(aarch64|arm64|ppc64)")
  set(kiln_cpu_flag -mcpu=native)
elseif(NOT KILN_CPU STREQUAL "portable")
  set(kiln_cpu_flag -march=${KILN_CPU})
elseif(kiln_processor MATCHES "^(x86_64|amd64)$")
  set(kiln_cpu_flag -march=x86-64-v2)
elseif(kiln_processor MATCHES "^(aarch64|arm64)$")
  set(kiln_cpu_flag -march=armv8-a)
else()
  set(kiln_cpu_flag "")
endif()

include(CheckCXXCompilerFlag)
string(MAKE_C_IDENTIFIER "KILN_HAS${kiln_cpu_flag}" kiln_cpu_check)
check_cxx_compiler_flag("${kiln_cpu_flag}" ${kiln_cpu_check})
if(NOT ${kiln_cpu_check})
  message(FATAL_ERROR "KILN_CPU is '${KILN_CPU}', but the compiler does not know ${kiln_cpu_flag}: "
    "use native, portable or a value for -march")
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(kiln_options INTERFACE)
target_link_libraries(kiln_options INTERFACE kiln_warnings kiln_cuda OpenMP::OpenMP_CXX)
# Without errno and traps, loops with sqrt or a comparison vectorise. Unlike -ffast-math, this changes no result.
kiln_add_flags(kiln_options CXX ${kiln_cpu_flag} -fno-math-errno -fno-trapping-math -fno-semantic-interposition)
target_compile_features(kiln_options INTERFACE cxx_std_20)
kiln_add_flags(kiln_options CUDA ${kiln_nvcc_flags})

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU") # it takes a source file that is joined with others for a header
  kiln_add_flags(kiln_warnings CXX -Wno-subobject-linkage)
  kiln_add_flags(kiln_warnings CUDA -Xcompiler=-Wno-subobject-linkage)
endif()

if(KILN_QUICK_BUILD)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # It collects its garbage only past a gigabyte, twice this many KiB, which few files reach.
    kiln_add_flags(kiln_warnings CXX --param=ggc-min-heapsize=524288)
    kiln_add_flags(kiln_warnings CUDA -Xcompiler=--param=ggc-min-heapsize=524288)
  endif()
  add_library(kiln_light_optimisation INTERFACE)
  kiln_add_flags(kiln_light_optimisation CXX -Og)
  if(NOT KILN_KERNEL_TESTS_ONLY) # the least that fuses the kernels' multiply-adds; g++ 12 then leaves most loops scalar
    string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
  endif()
  if(kiln_with_cuda)
    # nvcc takes one -O, and it is for the host's code.
    string(REGEX REPLACE "-O[0-3]" "-O0" CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.9)
      kiln_add_flags(kiln_warnings CUDA --Ofast-compile=max)
    endif()
  endif()
endif()
