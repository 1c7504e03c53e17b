find_package(Python REQUIRED COMPONENTS Interpreter)
add_test(NAME python COMMAND Python::Interpreter -B -m pytest -q -rs -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(python PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python")
add_subdirectory(libraries)
