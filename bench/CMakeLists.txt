# The program `bench`. It times the library's code and not its own.
add_compile_options($<$<CONFIG:Release>:-O1>)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
kiln_select_sources(sources)
add_executable(bench ${sources})
target_include_directories(bench PRIVATE . ../examples) # the models are the examples' own
target_link_libraries(bench PRIVATE kiln::kiln CLI11::CLI11 nlohmann_json::nlohmann_json kiln_warnings)
target_precompile_headers(bench PRIVATE <kiln/kiln.h> <algorithm> <cmath> <iostream> <sstream>)
if(kiln_with_cuda)
  target_link_libraries(bench PRIVATE CUDA::cudart_static)
endif()
