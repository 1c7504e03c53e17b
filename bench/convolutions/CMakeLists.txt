# The program `bench_convolutions`. It reaches cuDNN's engines through the private headers of ops/conv2d/.
if(kiln_with_cudnn)
  add_executable(bench_convolutions layers.cpp search_cudnn.cpp sweep_cudnn.cpp ../timing_cuda.cpp)
  target_include_directories(bench_convolutions PRIVATE .. ../../examples ../../ops)
  target_link_libraries(bench_convolutions PRIVATE kiln::kiln kiln_cuda CLI11::CLI11 nlohmann_json::nlohmann_json
    kiln_warnings)
endif()
