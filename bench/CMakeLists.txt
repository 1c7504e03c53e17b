# The program `bench`. It times the library's code and not its own.
add_compile_options($<$<CONFIG:Release>:-O$<IF:$<BOOL:${KILN_QUICK_BUILD}>,0,1>>)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/bench/(convolutions|footprint|peer/libtorch)/[^/]+$")
kiln_select_sources(sources)
# The Python tests link these three too.
set_source_files_properties(cases.cpp snake.cpp workloads.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
kiln_join_sources(sources bench)
add_executable(bench ${sources})
target_include_directories(bench PRIVATE . ../examples) # it shares the examples' models
target_link_libraries(bench PRIVATE kiln::kiln CLI11::CLI11 nlohmann_json::nlohmann_json kiln_warnings)
target_precompile_headers(bench PRIVATE <kiln/kiln.h> <algorithm> <cmath> <iostream> <sstream>)
if(kiln_with_cuda)
  target_link_libraries(bench PRIVATE CUDA::cudart_static)
endif()
add_subdirectory(convolutions)

# footprint/footprint.py compiles its programs itself, as a user would. This target only gives the linter their flags.
file(GLOB programs CONFIGURE_DEPENDS footprint/*.cpp)
add_library(bench_footprint OBJECT EXCLUDE_FROM_ALL ${programs})
target_link_libraries(bench_footprint PRIVATE kiln::kiln kiln_warnings)
string(TOLOWER "${kiln_with_cuda}" cuda)
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/footprint/build.json
  "{\"compiler\": \"${CMAKE_CXX_COMPILER}\", \"cuda\": \"${cuda}\"}\n")
