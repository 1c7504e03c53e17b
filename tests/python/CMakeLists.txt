find_package(Python REQUIRED COMPONENTS Interpreter)

# Building this folder, as `./dev test-python` does, also builds what its tests use from elsewhere.
add_custom_target(kiln_python_test_needs ALL)
add_dependencies(kiln_python_test_needs kiln_python)
if(KILN_EXAMPLES)
  add_dependencies(kiln_python_test_needs custom_ops finetune_gpt2 fit_image train_images)
endif()

add_test(NAME python COMMAND Python::Interpreter -B -m pytest -q -rs -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
# The longest test starts first, and so does not run alone at the end.
set_tests_properties(python PROPERTIES ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python" COST 100)
add_subdirectory(libraries)
if(KILN_EXAMPLES)
  add_subdirectory(export)
endif()

if(KILN_BENCH) # It has the benchmark's own models, whose objects it shares.
  add_executable(run_model interop/run_model.cpp "$<FILTER:$<TARGET_OBJECTS:bench>,INCLUDE,/(cases|snake|workloads)[.]cpp>")
  target_include_directories(run_model PRIVATE ${PROJECT_SOURCE_DIR}/bench ${PROJECT_SOURCE_DIR}/examples)
  target_link_libraries(run_model PRIVATE kiln::kiln nlohmann_json::nlohmann_json kiln_warnings)
endif()
