# One program for each folder of tests: core_tests, ops_tests and so on.
# Their time is spent in the library, so optimising them would only slow the build.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(kiln_test_support STATIC main.cpp ${support_sources})
target_include_directories(kiln_test_support PUBLIC . ${PROJECT_SOURCE_DIR})
target_link_libraries(kiln_test_support PUBLIC kiln::kiln GTest::gtest kiln_warnings)
kiln_precompiled_headers(kiln_tests_pch FOR_PROGRAMS HEADERS <gtest/gtest.h> <kiln/kiln.h>
  USES kiln::kiln GTest::gtest kiln_warnings)

set(folders core autograd ops compiler io nn inspect check)
set(io_uses ZLIB::ZLIB)
set(inspect_uses nlohmann_json::nlohmann_json)
if(KILN_EXAMPLES)
  list(APPEND folders examples)
  set(examples_uses kiln_examples_common)
endif()

set(discovery "include([[${PROJECT_SOURCE_DIR}/cmake/test_suites.cmake]])\n")
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp ${folder}/*.cu)
  kiln_select_sources(sources)
  if(NOT sources)
    continue()
  endif()
  add_executable(${folder}_tests ${sources})
  target_include_directories(${folder}_tests PRIVATE ${PROJECT_SOURCE_DIR}/${folder})
  target_link_libraries(${folder}_tests PRIVATE kiln_test_support ${${folder}_uses})
  target_precompile_headers(${folder}_tests REUSE_FROM kiln_tests_pch)
  string(APPEND discovery "kiln_add_suites(${folder} [[$<TARGET_FILE:${folder}_tests>]])\n")
endforeach()

include(${PROJECT_SOURCE_DIR}/third_party/dlpack.cmake)
kiln_find_dlpack()
if(TARGET kiln_dlpack)
  set_source_files_properties(io/dlpack_test.cpp PROPERTIES COMPILE_DEFINITIONS KILN_TEST_DLPACK
    COMPILE_OPTIONS "-isystem;$<TARGET_PROPERTY:kiln_dlpack,INTERFACE_INCLUDE_DIRECTORIES>")
endif()

# CTest asks the programs for their suites each time that it runs.
file(GENERATE OUTPUT suites-$<CONFIG>.cmake CONTENT "${discovery}")
if(CMAKE_CONFIGURATION_TYPES)
  set(config "\${CTEST_CONFIGURATION_TYPE}")
else()
  set(config ${CMAKE_BUILD_TYPE})
endif()
set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_BINARY_DIR}/suites-${config}.cmake)

if(KILN_EXAMPLES)
  add_test(NAME examples.custom_op COMMAND custom_op) # it fails unless its checks do as they should, and it learns
  set_tests_properties(examples.custom_op PROPERTIES ENVIRONMENT "KILN_CACHE_DIR=")
  add_test(NAME examples.pinn COMMAND pinn) # it fails unless it matches the known solution
  add_test(NAME examples.pinn.untrained COMMAND pinn --steps 1)
  set_tests_properties(examples.pinn.untrained PROPERTIES PASS_REGULAR_EXPRESSION "error: the largest error is above")
  add_test(NAME examples.train_table COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:train_table>
    -DFOLDER=${CMAKE_CURRENT_BINARY_DIR}/train_table -P ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_table.cmake)
  foreach(name train_gpt train_resnet)
    add_test(NAME examples.${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/examples/resume.sh $<TARGET_FILE:${name}>)
  endforeach()
endif()
if(TARGET kiln_simulator)
  add_subdirectory(lessons)
endif()
add_subdirectory(docs)
if(KILN_INSTALL)
  add_subdirectory(install)
endif()
if(KILN_BENCH)
  add_subdirectory(bench)
endif()
if(KILN_PYTHON)
  add_subdirectory(python)
endif()
