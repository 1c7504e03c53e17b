# The benchmark's own checks, on tiny cases and the best device. No time is judged.
foreach(suite kernels train)
  add_test(NAME bench.${suite} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMAND bench ${suite} --cases ${CMAKE_CURRENT_SOURCE_DIR}/cases.json --no-peer --each-kernel --explain)
endforeach()
add_test(NAME bench.first_call WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMAND bench train custom-op --cases ${CMAKE_CURRENT_SOURCE_DIR}/cases.json --no-peer --first-call)
set_tests_properties(bench.train PROPERTIES FAIL_REGULAR_EXPRESSION MISS) # a loss that drifts
