# One program for each folder of tests: core_tests, ops_tests and so on.
# Their time is spent in the library, so optimising them would only slow the build.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)

# The reliability tests make each request for memory fail in turn, and the library has no code for that. So they get a
# second link of its objects, in which the linker sends each call of CachingAllocator::allocate to faults.cpp.
# It can do so only for calls between files, so a unity build must compile allocator.cpp alone.
set(allocate_symbol _ZN4kiln6detail16CachingAllocator8allocateEmPv)
get_target_property(layers kiln LINK_LIBRARIES)
add_library(kiln_with_faults SHARED EXCLUDE_FROM_ALL)
target_link_libraries(kiln_with_faults PRIVATE ${layers})
target_link_options(kiln_with_faults PRIVATE $<TARGET_PROPERTY:kiln,LINK_OPTIONS> LINKER:--wrap=${allocate_symbol})
target_include_directories(kiln_with_faults INTERFACE $<TARGET_PROPERTY:kiln,INTERFACE_INCLUDE_DIRECTORIES>)
target_compile_features(kiln_with_faults INTERFACE cxx_std_20)
set_property(TARGET kiln_with_faults PROPERTY BUILD_RPATH ${kiln_cuda_rpath})
set_source_files_properties(reliability/faults.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_DEFINITIONS KILN_ALLOCATE_SYMBOL="${allocate_symbol}")
set(library $<IF:$<STREQUAL:$<TARGET_PROPERTY:NAME>,reliability_tests>,kiln_with_faults,kiln::kiln>)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
kiln_join_sources(support_sources test_support)
add_library(kiln_test_support STATIC main.cpp ${support_sources})
target_include_directories(kiln_test_support PUBLIC . ${PROJECT_SOURCE_DIR})
target_link_libraries(kiln_test_support PUBLIC ${library} GTest::gtest kiln_warnings)
kiln_precompiled_headers(kiln_tests_pch FOR_PROGRAMS HEADERS <gtest/gtest.h> <kiln/kiln.h>
  USES kiln::kiln GTest::gtest kiln_warnings)

set(folders core autograd ops compiler io nn inspect check exporter reliability threads fuzz)
set(io_uses ZLIB::ZLIB)
set(inspect_uses nlohmann_json::nlohmann_json)
if(KILN_EXAMPLES)
  list(APPEND folders examples)
  set(examples_uses kiln_examples_common)
endif()

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  set(has_thread_sanitizer ON)
  set(folders threads) # the other tests would give it little to see
elseif(KILN_KERNEL_TESTS_ONLY)
  set(folders ops check nn compiler)
  set(check_only "/registry_test")
  set(nn_only "/(clip|optim|sampling)_test")
  set(compiler_only "/fusion_test")
endif()

set_source_files_properties(io/dlpack_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON) # it gets flags of its own
set(discovery "include([[${PROJECT_SOURCE_DIR}/cmake/test_suites.cmake]])\n")
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp ${folder}/*.cu)
  kiln_select_sources(sources)
  if(DEFINED ${folder}_only)
    list(FILTER sources INCLUDE REGEX "${${folder}_only}")
  endif()
  if(NOT sources)
    continue()
  endif()
  kiln_join_sources(sources ${folder}_tests)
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

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
  include(sanitizers.cmake)
endif()
if(has_thread_sanitizer OR KILN_KERNEL_TESTS_ONLY)
  return()
endif()
if(KILN_EXAMPLES)
  add_test(NAME examples.custom_op COMMAND custom_op) # it fails unless its checks do as they should, and it learns
  set_tests_properties(examples.custom_op PROPERTIES ENVIRONMENT "KILN_CACHE_DIR=")
  add_test(NAME examples.pinn COMMAND pinn) # it fails unless it matches the known solution
  add_test(NAME examples.pinn.untrained COMMAND pinn --steps 1)
  set_tests_properties(examples.pinn.untrained PROPERTIES PASS_REGULAR_EXPRESSION "error: the largest error is above")
  add_test(NAME examples.train_ppo COMMAND train_ppo --envs 1024) # it fails unless it solves the task
  add_test(NAME examples.train_table COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:train_table>
    -DFOLDER=${CMAKE_CURRENT_BINARY_DIR}/train_table -P ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_table.cmake)
  add_test(NAME examples.train_lstm COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:train_lstm>
    -DFOLDER=${CMAKE_CURRENT_BINARY_DIR}/train_lstm -P ${CMAKE_CURRENT_SOURCE_DIR}/examples/train_lstm.cmake)
  add_test(NAME examples.finetune_gpt2.keeps_files COMMAND finetune_gpt2 no_model --logits ${CMAKE_CURRENT_LIST_FILE})
  set_tests_properties(examples.finetune_gpt2.keeps_files PROPERTIES PASS_REGULAR_EXPRESSION "error: .* Add --overwrite")
  foreach(name train_gpt train_resnet train_diffusion)
    add_test(NAME examples.${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/examples/resume.sh $<TARGET_FILE:${name}>)
  endforeach()
  add_test(NAME examples.train_gpt.f16
    COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/examples/resume.sh $<TARGET_FILE:train_gpt> --dtype f16 --muon-lr 0.02)
  set_tests_properties(examples.train_diffusion PROPERTIES SKIP_REGULAR_EXPRESSION "needs libpng")
endif()
if(TARGET kiln_simulator)
  add_subdirectory(lessons)
endif()
if(kiln_with_cuda)
  add_subdirectory(gpu)
endif()
add_subdirectory(distributed)
add_subdirectory(compat)
add_subdirectory(docs)
if(KILN_FUZZ)
  add_subdirectory(fuzz)
endif()
if(KILN_INSTALL)
  add_subdirectory(install)
endif()
if(KILN_BENCH)
  add_subdirectory(bench)
endif()
if(KILN_PYTHON)
  add_subdirectory(python)
endif()
