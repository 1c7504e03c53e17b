add_executable(simulator_tests)
kiln_simulate(simulator_tests ${CMAKE_CURRENT_SOURCE_DIR}/simulator_test.cu)
target_link_libraries(simulator_tests PRIVATE kiln_test_support)
add_test(NAME lessons.simulator COMMAND simulator_tests)

# The program must fail, with a message that matches the pattern.
set(expect_failure bash ${CMAKE_CURRENT_SOURCE_DIR}/expect_failure.sh)
function(kiln_expect_failure name program pattern)
  add_test(NAME lessons.${name} COMMAND ${expect_failure} ${pattern} $<TARGET_FILE:${program}>)
endfunction()

find_package(Python 3.10 COMPONENTS Interpreter)
set(course ${PROJECT_SOURCE_DIR}/examples/lessons)
set(with_compiler ${CMAKE_COMMAND} -E env CXX=${CMAKE_CXX_COMPILER} ${Python_EXECUTABLE} -B)
set(simulate ${with_compiler} ${course}/simulator/simulate.py --build ${PROJECT_BINARY_DIR}/simulator)
if(Python_Interpreter_FOUND)
  add_test(NAME lessons.programs
    COMMAND ${with_compiler} ${CMAKE_CURRENT_SOURCE_DIR}/programs_test.py ${PROJECT_BINARY_DIR}/simulator)
  add_test(NAME lessons.pages COMMAND Python::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/pages_test.py)
endif()

file(GLOB pages CONFIGURE_DEPENDS ${course}/[0-9]*_*/README.md)
foreach(page IN LISTS pages)
  cmake_path(GET page PARENT_PATH folder)
  string(REGEX REPLACE ".*/([0-9]+)_[^/]*$" "\\1" number ${folder})
  if(TARGET lesson_${number})
    add_test(NAME lessons.${number} COMMAND lesson_${number})
    add_test(NAME lessons.${number}.solution COMMAND lesson_${number}_solution)
    kiln_expect_failure(${number}.unsolved lesson_${number}_exercise "FAILED: .*Hint: ")
  elseif(Python_Interpreter_FOUND)
    add_test(NAME lessons.${number} COMMAND ${simulate} ${folder}/program.cu)
    add_test(NAME lessons.${number}.solution COMMAND ${simulate} ${folder}/solution.cu)
    add_test(NAME lessons.${number}.unsolved
      COMMAND ${expect_failure} "FAILED: .*Hint: " ${simulate} ${folder}/exercise.cu)
  endif()
  foreach(name ${number} ${number}.solution)
    string(REPLACE . _ program lesson_${name}_gpu)
    # A whole program does not skip itself where there is no GPU.
    if(TARGET ${program} AND (kiln_gpus OR TARGET lesson_${number}))
      add_test(NAME lessons.${name}.cuda COMMAND ${program})
      set_tests_properties(lessons.${name}.cuda PROPERTIES SKIP_RETURN_CODE 77)
    endif()
  endforeach()
endforeach()

# In the simulator the allocator's two races always show.
if(Python_Interpreter_FOUND)
  set_tests_properties(lessons.9 PROPERTIES FAIL_REGULAR_EXPRESSION FAILED
    PASS_REGULAR_EXPRESSION "yes +1\n[^\n]*yes +2 !\n[^\n]*no +1\n[^\n]*yes +2 !\n[^\n]*no +1\n")
endif()

string(REPEAT "  fails +[0-9]+ [a-z ]+." 10 ten_failures)
kiln_expect_failure(12.all_ten_fail lesson_12_exercise ${ten_failures})

kiln_lesson_program(lesson_1_mistakes lesson_1_tables ${CMAKE_CURRENT_SOURCE_DIR}/mistakes.cu SIMULATOR)
kiln_expect_failure(missing_barrier lesson_1_mistakes
  "shared-memory race in no_barrier: thread .1, 0, 0. of block .[0-9]+, 0, 0. writes 4 bytes at byte 4 of shared `tile`")
kiln_expect_failure(overrun lesson_1_mistakes
  "out of bounds in overrun: thread .3, 0, 0. of block .0, 0, 0. reads 4 bytes at byte 12 of input 0, which has 12")
kiln_expect_failure(unguarded lesson_1_mistakes "\"unguarded\" of sqrt_grad.wrong_values")
kiln_expect_failure(goal_missed lesson_1_mistakes "\"narrow\" of sqrt_grad.the values are right, but each load")

# 2048 warps each store and load once, with 31 extra passes.
kiln_lesson_program(lesson_banks lesson_1_tables ${CMAKE_CURRENT_SOURCE_DIR}/banks/kernels.cu SIMULATOR)
add_test(NAME lessons.once COMMAND lesson_banks --once)
set_tests_properties(lessons.once PROPERTIES
  PASS_REGULAR_EXPRESSION "32 words in a bank\t1\t2048\t8192\t2048\t8192\t63488\t63488\n")
if(kiln_with_cuda)
  kiln_lesson_program(lesson_banks_gpu lesson_1_tables ${CMAKE_CURRENT_SOURCE_DIR}/banks/kernels.cu GPU)
  set_target_properties(lesson_banks_gpu PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
