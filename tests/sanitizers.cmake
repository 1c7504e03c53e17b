# What CTest needs in a build with a sanitizer.

if(has_thread_sanitizer)
  # The sanitizer cannot see how OpenMP's runtime orders its threads. Archer, which comes with LLVM's libomp, tells it.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-resource-dir OUTPUT_VARIABLE resources
    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_library(KILN_ARCHER archer HINTS ${resources}/../..)
  if(NOT KILN_ARCHER OR NOT "omp" IN_LIST OpenMP_CXX_LIB_NAMES)
    message(FATAL_ERROR "The thread sanitizer needs clang, with LLVM's libomp and libarcher (on Debian, libomp-22-dev)")
  endif()
  set(environment [=[
    set(ENV{OMP_TOOL_LIBRARIES} [[@KILN_ARCHER@]])
    set(ENV{TSAN_OPTIONS} "ignore_noninstrumented_modules=1 $ENV{TSAN_OPTIONS}")
  ]=])

  # The suites run without the cache, which would hide races (core/src/sanitizers.h). This run checks the cache itself.
  add_test(NAME threads.with_cache COMMAND threads_tests)
  set_tests_properties(threads.with_cache PROPERTIES ENVIRONMENT KILN_NO_CACHE=0)
else()
  # LLVM's libomp loses a block of its own when a team grows.
  file(CONFIGURE OUTPUT leaks.txt CONTENT "leak:libomp.so\n")
  set(environment [=[
    set(ENV{LSAN_OPTIONS} "suppressions='@CMAKE_CURRENT_BINARY_DIR@/leaks.txt' print_suppressions=0 $ENV{LSAN_OPTIONS}")
    set(ENV{UBSAN_OPTIONS} "print_stacktrace=1 $ENV{UBSAN_OPTIONS}")
  ]=])
endif()

file(CONFIGURE OUTPUT sanitizer_environment.cmake CONTENT "${environment}" @ONLY)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/sanitizer_environment.cmake)
