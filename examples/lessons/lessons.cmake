# For each lesson N, the programs lesson_N, lesson_N_exercise and lesson_N_solution run in the simulator. A CUDA build
# also has each of them with the suffix _gpu. But a quick build on a machine that could not run those only compiles
# their kernels, apart from lesson_1_gpu.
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

# Makes the C++ compiler build `source` of `target` for the simulator. Unoptimised, each access in the source is one
# access, whatever the compiler; and -fsanitize=thread announces each to simulator/hooks.cpp.
# Further arguments are flags. They come after the target's, since with clang a later -Wextra would undo them.
function(kiln_simulate target source)
  set(flags ${ARGN} -O0 -fsanitize=thread -fno-semantic-interposition -U_FORTIFY_SOURCE
    -I${CMAKE_CURRENT_FUNCTION_LIST_DIR}/simulator/include -Wno-unknown-pragmas -Wno-attributes -Wno-sign-compare)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    list(APPEND flags --param=tsan-instrument-func-entry-exit=0 -Wno-class-memaccess)
  else()
    list(APPEND flags -mllvm=-tsan-instrument-read-before-write -mllvm=-tsan-instrument-func-entry-exit=0)
    list(TRANSFORM flags REPLACE "^-mllvm=" "-mllvm;")
  endif()
  # A file has one language in a folder, and nvcc needs this one too.
  set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/simulated/${target}.cpp)
  file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${source}\"\n")
  set_source_files_properties(${wrapper} PROPERTIES COMPILE_OPTIONS "${flags}" SKIP_PRECOMPILE_HEADERS ON)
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
    file(STRINGS ${source} lines REGEX "^#include")
    list(APPEND includes ${lines})
    string(REGEX REPLACE ".*/([1-9])_[^/]*/(.*)\\.cu$" "lesson_\\1_\\2" own ${source})
    string(APPEND bodies "namespace ${own} {\nusing namespace lesson;\n}\n"
      "#define lesson ${own}\n#include \"${source}\"\n#undef lesson\n")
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
  endif()
endfunction()

file(GLOB lessons CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/[1-9]_*/lesson.cpp)
foreach(description IN LISTS lessons)
  cmake_path(GET description PARENT_PATH folder)
  string(REGEX REPLACE ".*/([1-9])_[^/]*$" "lesson_\\1" lesson ${folder})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(${lesson}_tables OBJECT ${sources})
  target_link_libraries(${lesson}_tables PRIVATE kiln_simulator)
  kiln_share_kiln_h(${lesson}_tables)
  foreach(file kernels exercise solution)
    string(REPLACE _kernels "" name ${lesson}_${file})
    kiln_lesson_program(${name} ${lesson}_tables ${folder}/${file}.cu SIMULATOR)
    if(kiln_with_cuda AND KILN_QUICK_BUILD AND NOT kiln_gpus AND NOT name STREQUAL "lesson_1")
      list(APPEND only_compiled_${file} ${folder}/${file}.cu)
    elseif(kiln_with_cuda)
      kiln_lesson_program(${name}_gpu ${lesson}_tables ${folder}/${file}.cu GPU)
    endif()
  endforeach()
endforeach()
if(only_compiled_kernels)
  kiln_compile_lessons_together(lesson_kernels ${only_compiled_kernels})
  kiln_compile_lessons_together(lesson_exercises ${only_compiled_exercise} ${only_compiled_solution})
  target_compile_options(lesson_exercises PRIVATE "${kiln_exercise_nvcc_flags}")
endif()
