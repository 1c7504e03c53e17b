# Configures parent/ around KILN_SOURCE inside WORK, and checks that kiln keeps to itself. It builds nothing:
# `./dev test-packages` does that.
cmake_minimum_required(VERSION 3.25)

file(REMOVE_RECURSE ${WORK})
execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND ${CMAKE_COMMAND} -C ${SETTINGS} -S ${CMAKE_CURRENT_LIST_DIR}/parent
  -B ${WORK} -DFOLDER=${KILN_SOURCE} -DKILN_CUDA=${WITH_CUDA} -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
  -DCMAKE_BUILD_TYPE= -DCMAKE_CXX_FLAGS=)

file(STRINGS ${WORK}/compile_commands.json own REGEX "\"command\": .*/fit\\.cpp")
string(REGEX MATCHALL " -[^ ]+" flags "${own}")
list(FILTER flags EXCLUDE REGEX "^ -(I.*/include|o|c)$")
if(NOT flags MATCHES "^ -std=gnu\\+\\+2[3b]$")
  message(FATAL_ERROR "the parent's program should have no flag but its own standard, and has: ${flags}")
endif()

file(STRINGS ${WORK}/compile_commands.json kernel REGEX "\"command\": .*/ops/sqrt/sqrt\\.cpp")
if(NOT kernel MATCHES " -O3 " OR kernel MATCHES "=native| -Werror")
  message(FATAL_ERROR "a subproject's kernels should be optimised and portable, and warnings not errors: ${kernel}")
endif()

execute_process(COMMAND ${CMAKE_CTEST_COMMAND} --test-dir ${WORK} --show-only OUTPUT_VARIABLE tests)
if(NOT tests MATCHES "Total Tests: 0")
  message(FATAL_ERROR "kiln added tests to its parent:\n${tests}")
endif()

execute_process(COMMAND ${CMAKE_COMMAND} --install ${WORK} --prefix ${WORK}/installed RESULT_VARIABLE status)
if(NOT status EQUAL 0 OR EXISTS ${WORK}/installed)
  message(FATAL_ERROR "kiln added install rules to its parent")
endif()
file(REMOVE_RECURSE ${WORK})
