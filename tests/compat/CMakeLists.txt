# These use nothing of tests/support, which may change.
file(GLOB sources CONFIGURE_DEPENDS v*/*.cpp)
add_executable(compat_tests ../main.cpp ${sources})
target_compile_definitions(compat_tests PRIVATE KILN_COMPAT_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(compat_tests PRIVATE kiln::kiln GTest::gtest kiln_warnings)
target_precompile_headers(compat_tests REUSE_FROM kiln_tests_pch)
add_test(NAME compat COMMAND compat_tests)
set_tests_properties(compat PROPERTIES ENVIRONMENT "KILN_CACHE_DIR=")
add_test(NAME compat.stored_files COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/stored_files.cmake)
