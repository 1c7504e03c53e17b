# Reading headers is a third or more of a typical file's compile time.

# kiln_precompiled_headers(name HEADERS header... USES library... [FOR_PROGRAMS])
# Precompiles the headers once, for target_precompile_headers(target REUSE_FROM name). Such a target must be compiled
# with the flags that these libraries and the current folder give.
function(kiln_precompiled_headers name)
  cmake_parse_arguments(PARSE_ARGV 1 pch FOR_PROGRAMS "" "HEADERS;USES")
  set(source ${PROJECT_BINARY_DIR}/generated/empty.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE ${pch_USES})
  target_precompile_headers(${name} PRIVATE ${pch_HEADERS})
  if(pch_FOR_PROGRAMS) # whose position-independent code is of another kind than a library's
    set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
    target_compile_options(${name} PRIVATE ${CMAKE_CXX_COMPILE_OPTIONS_PIE})
  endif()
endfunction()

# In a quick build, these unoptimised programs, or parts of programs, share one precompiled <kiln/kiln.h>.
function(kiln_share_kiln_h)
  if(NOT KILN_QUICK_BUILD)
    return()
  endif()
  if(NOT TARGET kiln_h_pch)
    kiln_precompiled_headers(kiln_h_pch FOR_PROGRAMS HEADERS <kiln/kiln.h> USES kiln::kiln kiln_warnings)
    target_compile_options(kiln_h_pch PRIVATE -O0)
  endif()
  foreach(target IN LISTS ARGN)
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
    target_compile_options(${target} PRIVATE -O0 ${CMAKE_CXX_COMPILE_OPTIONS_PIE})
    target_precompile_headers(${target} REUSE_FROM kiln_h_pch)
  endforeach()
endfunction()

unset(CMAKE_PCH_PROLOGUE) # it would mark kiln's headers as the system's, and so hide their warnings
