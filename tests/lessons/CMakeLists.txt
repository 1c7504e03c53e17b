add_executable(simulator_tests)
kiln_simulate(simulator_tests ${CMAKE_CURRENT_SOURCE_DIR}/simulator_test.cu)
target_link_libraries(simulator_tests PRIVATE kiln_test_support)
add_test(NAME lessons.simulator COMMAND simulator_tests)

# The program must fail, with a message that matches the pattern.
function(kiln_expect_failure name program pattern)
  add_test(NAME lessons.${name}
    COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/expect_failure.sh $<TARGET_FILE:${program}> ${pattern})
endfunction()

foreach(number RANGE 1 9)
  if(NOT TARGET lesson_${number})
    continue()
  endif()
  add_test(NAME lessons.${number} COMMAND lesson_${number})
  add_test(NAME lessons.${number}.solution COMMAND lesson_${number}_solution)
  kiln_expect_failure(${number}.unsolved lesson_${number}_exercise "FAILED: .*Hint: ")
  foreach(name ${number} ${number}.solution)
    string(REPLACE . _ program lesson_${name}_gpu)
    if(TARGET ${program})
      add_test(NAME lessons.${name}.cuda COMMAND ${program})
      set_tests_properties(lessons.${name}.cuda PROPERTIES SKIP_RETURN_CODE 77)
    endif()
  endforeach()
endforeach()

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
