# What test_library.py loads, beside the example's libcustom_ops.so.
add_library(clashing_ops MODULE clashing_ops.cpp)
target_link_libraries(clashing_ops PRIVATE kiln::kiln kiln_warnings)

add_library(other_kiln SHARED other_kiln.cpp)
target_include_directories(other_kiln PUBLIC ${PROJECT_SOURCE_DIR}/core/include)
target_compile_features(other_kiln PUBLIC cxx_std_20)
add_library(ops_for_other_kiln MODULE other_kiln.cpp)
target_compile_definitions(ops_for_other_kiln PRIVATE KILN_IS_THE_USER)
target_link_libraries(ops_for_other_kiln PRIVATE other_kiln)
