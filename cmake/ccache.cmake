# Compiles through ccache where it is installed, unless a launcher is set already.
find_program(KILN_CCACHE ccache)
foreach(language CXX CUDA)
  if(KILN_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER AND NOT DEFINED ENV{CMAKE_${language}_COMPILER_LAUNCHER})
    # It needs these two to cache a file that uses a precompiled header.
    set(CMAKE_${language}_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${KILN_CCACHE})
  endif()
endforeach()
if(KILN_CCACHE AND CMAKE_CXX_COMPILER_ID MATCHES "Clang") # whose precompiled headers hold their sources' times
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:SHELL:-Xclang -fno-pch-timestamp>")
endif()
