# For each lesson N, the programs lesson_N, lesson_N_exercise and lesson_N_solution run in the simulator. A CUDA build
# also has each of them with the suffix _gpu. But a quick build on a machine that could not run those only compiles
# their kernels, apart from lesson_1_gpu.
#
# A lesson with a program.cu holds whole CUDA programs, which simulator/simulate.py builds for the simulator, so it has
# only the _gpu targets. One with a program.cpp has no kernels, and so none of those.
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  return() # the simulator takes a sanitizer's place, and there is room for only one
endif()

file(GLOB simulator_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/simulator/*.cpp)
kiln_join_sources(simulator_sources simulator)
add_library(kiln_simulator STATIC ${simulator_sources})
target_include_directories(kiln_simulator PUBLIC ${CMAKE_CURRENT_LIST_DIR})
target_compile_options(kiln_simulator PRIVATE -O2 -fno-semantic-interposition)
target_link_libraries(kiln_simulator PUBLIC kiln::kiln kiln_warnings)

file(GLOB harness_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/harness/*.cpp)
kiln_join_sources(harness_sources lesson_harness)
add_library(kiln_lesson_harness STATIC ${harness_sources})
target_link_libraries(kiln_lesson_harness PUBLIC kiln_simulator)
kiln_share_kiln_h(kiln_lesson_harness)

# Unoptimised, each access in the source is one access, whatever the compiler; and -fsanitize=thread announces each to
# simulator/hooks.cpp.
function(kiln_simulator_flags variable)
  set(flags -O0 -fsanitize=thread -fno-semantic-interposition -U_FORTIFY_SOURCE
    -I${CMAKE_CURRENT_FUNCTION_LIST_DIR}/simulator/include -Wno-unknown-pragmas -Wno-attributes -Wno-sign-compare)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND flags --param=tsan-instrument-func-entry-exit=0 -Wno-class-memaccess)
  else()
    list(APPEND flags -mllvm=-tsan-instrument-read-before-write -mllvm=-tsan-instrument-func-entry-exit=0)
    list(TRANSFORM flags REPLACE "^-mllvm=" "-mllvm;")
  endif()
  set(${variable} ${flags} PARENT_SCOPE)
endfunction()

# A lesson's .cu file spends most of its compile time on these.
if(KILN_QUICK_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  kiln_precompiled_headers(kiln_lesson_pch FOR_PROGRAMS
    HEADERS <cuda_runtime.h> <algorithm> <kiln/kernel/call.h> USES kiln_simulator)
  kiln_simulator_flags(flags)
  target_compile_options(kiln_lesson_pch PRIVATE ${flags})
endif()

# Makes the C++ compiler build `source` of `target` for the simulator.
# Further arguments are flags. They come after the target's, since with clang a later -Wextra would undo them.
function(kiln_simulate target source)
  kiln_simulator_flags(flags)
  # A file has one language in a folder, and nvcc needs this one too.
  set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/simulated/${target}.cpp)
  file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${source}\"\n")
  set_source_files_properties(${wrapper} PROPERTIES COMPILE_OPTIONS "${ARGN};${flags}")
  target_sources(${target} PRIVATE ${wrapper})
  target_link_libraries(${target} PRIVATE kiln_simulator)
  target_link_options(${target} PRIVATE LINKER:--wrap=memcpy,--undefined=__wrap_memcpy)
endfunction()

# An exercise leaves things unused until it is done.
set(kiln_exercise_nvcc_flags "$<$<COMPILE_LANGUAGE:CUDA>:--diag-suppress=177,550;-Xcompiler=-Wno-unused>")

# Has nvcc compile the sources as one file, since it takes seconds over the headers of even the shortest. Those come
# first, and each source then gets a namespace of its own.
function(kiln_compile_lessons_together name)
  set(includes "")
  set(bodies "")
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    string(REGEX REPLACE ".*/([0-9]+)_[^/]*/(.*)\\.cu$" "lesson_\\1_\\2" own ${source})
    file(STRINGS ${source} lines REGEX "^#include")
    if(EXISTS ${folder}/program.cu)
      list(TRANSFORM lines REPLACE "^#include \"" "#include \"${folder}/")
      string(APPEND bodies "namespace ${own} {\n#include \"${source}\"\n}\n")
    else()
      string(APPEND bodies "namespace ${own} {\nusing namespace lesson;\n}\n"
        "#define lesson ${own}\n#include \"${source}\"\n#undef lesson\n")
    endif()
    list(APPEND includes ${lines})
  endforeach()
  list(JOIN includes "\n" includes)
  file(CONFIGURE OUTPUT ${name}.cu CONTENT "@includes@\n@bodies@" @ONLY)
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
  target_link_libraries(${name} PRIVATE kiln_simulator)
  target_compile_definitions(${name} PRIVATE LESSON_IS_SIMULATED=false LESSON_IS_EXERCISE=false)
endfunction()

# A program of the steps in `source`, and the tables in the target `lesson`. `where` is SIMULATOR or GPU.
function(kiln_lesson_program name lesson source where)
  set(leniency "")
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${lesson} kiln_lesson_harness)
  target_compile_definitions(${name} PRIVATE LESSON_IS_SIMULATED=$<IF:$<STREQUAL:${where},GPU>,false,true>)
  if(source MATCHES "/kernels.cu$")
    target_compile_definitions(${name} PRIVATE LESSON_IS_EXERCISE=false)
  else()
    target_compile_definitions(${name} PRIVATE LESSON_IS_EXERCISE=true)
    target_compile_options(${name} PRIVATE "${kiln_exercise_nvcc_flags}")
    set(leniency -Wno-unused -Wno-unused-parameter)
  endif()
  if(where STREQUAL "GPU")
    target_sources(${name} PRIVATE ${source})
  else()
    kiln_simulate(${name} ${source} ${leniency})
    if(TARGET kiln_lesson_pch)
      set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
      target_compile_options(${name} PRIVATE ${CMAKE_CXX_COMPILE_OPTIONS_PIE})
      target_precompile_headers(${name} REUSE_FROM kiln_lesson_pch)
    endif()
  endif()
endfunction()

# The programs of a lesson in plain C++. Its judge.cpp has the `main` of the exercise and of the solution.
function(kiln_plain_lesson lesson folder)
  add_library(${lesson}_judge OBJECT ${folder}/judge.cpp)
  target_link_libraries(${lesson}_judge PUBLIC kiln::kiln kiln_warnings)
  add_executable(${lesson} ${folder}/program.cpp)
  target_link_libraries(${lesson} PRIVATE kiln::kiln kiln_warnings)
  foreach(file exercise solution)
    add_executable(${lesson}_${file} ${folder}/${file}.cpp)
    target_link_libraries(${lesson}_${file} PRIVATE ${lesson}_judge)
  endforeach()
  kiln_share_kiln_h(${lesson} ${lesson}_judge ${lesson}_exercise ${lesson}_solution)
endfunction()

file(GLOB pages CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/[0-9]*_*/README.md)
foreach(page IN LISTS pages)
  cmake_path(GET page PARENT_PATH folder)
  string(REGEX REPLACE ".*/([0-9]+)_[^/]*$" "lesson_\\1" lesson ${folder})
  if(EXISTS ${folder}/program.cpp)
    kiln_plain_lesson(${lesson} ${folder})
    continue()
  endif()
  set(first program)
  if(EXISTS ${folder}/lesson.cpp)
    set(first kernels)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    add_library(${lesson}_tables OBJECT ${sources})
    target_link_libraries(${lesson}_tables PRIVATE kiln_simulator)
    kiln_share_kiln_h(${lesson}_tables)
  endif()
  foreach(file ${first} exercise solution)
    string(REPLACE _${first} "" name ${lesson}_${file})
    if(TARGET ${lesson}_tables)
      kiln_lesson_program(${name} ${lesson}_tables ${folder}/${file}.cu SIMULATOR)
    endif()
    if(kiln_with_cuda AND KILN_QUICK_BUILD AND NOT kiln_gpus AND NOT name STREQUAL "lesson_1")
      list(APPEND only_compiled_${file} ${folder}/${file}.cu)
    elseif(kiln_with_cuda AND TARGET ${lesson}_tables)
      kiln_lesson_program(${name}_gpu ${lesson}_tables ${folder}/${file}.cu GPU)
    elseif(kiln_with_cuda)
      add_executable(${name}_gpu ${folder}/${file}.cu)
    endif()
  endforeach()
endforeach()
if(only_compiled_kernels)
  kiln_compile_lessons_together(lesson_kernels ${only_compiled_kernels} ${only_compiled_program})
  kiln_compile_lessons_together(lesson_exercises ${only_compiled_exercise} ${only_compiled_solution})
  target_compile_options(lesson_exercises PRIVATE "${kiln_exercise_nvcc_flags}")
endif()
