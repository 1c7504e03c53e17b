# The program `fuzz`: the targets under libFuzzer. Only the files that parse report their coverage, so that the rest
# runs at full speed and is compiled as in any sanitizer build.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang" OR NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize=address")
  message(FATAL_ERROR "KILN_FUZZ needs clang and -fsanitize=address, as the preset \"fuzz\" sets them")
endif()

set(parsers io/src/*.cpp nn/checkpoint.cpp nn/state_loading.cpp nn/optim/optimizer_state.cpp nn/optim/schedule.cpp
  core/src/cpu_quota.cpp core/src/device.cpp core/src/rtc/disk_cache.cpp)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/)
file(GLOB_RECURSE parsers ${parsers})
set_source_files_properties(${parsers} DIRECTORY ${PROJECT_SOURCE_DIR}
  PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link SKIP_PRECOMPILE_HEADERS ON)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "_test\\.cpp$")
add_executable(fuzz ${sources})
target_include_directories(fuzz PRIVATE .)
target_link_libraries(fuzz PRIVATE kiln_test_support)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
