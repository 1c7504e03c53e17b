# The headers of kiln/detail/ that are installed, because a public one or the Python module includes them. The others
# are only for kiln's own layers and tests. The test install.headers fails if this list has too few or too many.
set(kiln_installed_details attention.h cpu_vectors.h early_launch.cuh elementwise_device.cuh elementwise_loop.h
  float_math.h foreign_array.h foreign_function.h gpu.h host_device.h kernel_tools.h launch.cuh loop_array.h
  module_slots.h nvcc_check.h op_attrs.h tensor_impl.h tensor_map.h trace.h without_padding.h write_count.h)

# Makes the headers under `folder` part of kiln::kiln, in the build tree and in an install.
function(kiln_publish_headers folder)
  target_include_directories(kiln PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/${folder}>)
  if(NOT KILN_INSTALL)
    return()
  endif()
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/${folder}/ TYPE INCLUDE COMPONENT headers PATTERN detail EXCLUDE)
  list(TRANSFORM kiln_installed_details PREPEND ${PROJECT_SOURCE_DIR}/${folder}/kiln/detail/ OUTPUT_VARIABLE details)
  file(GLOB details ${details})
  install(FILES ${details} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kiln/detail COMPONENT headers)
endfunction()

# Drops from the list `variable` the files that, by their names, do not belong in this build.
function(kiln_select_sources variable)
  if(kiln_with_cuda)
    list(FILTER ${variable} EXCLUDE REGEX "_without_gpu\\.cpp$")
  else()
    list(FILTER ${variable} EXCLUDE REGEX "(\\.cu|_cuda\\.cpp)$")
  endif()
  if(NOT kiln_with_cudnn)
    list(FILTER ${variable} EXCLUDE REGEX "_cudnn\\.cpp$")
  endif()
  return(PROPAGATE ${variable})
endfunction()

set(kiln_common_headers <algorithm> <array> <atomic> <cmath> <functional> <list> <map> <memory> <mutex>
  <numeric> <optional> <set> <span> <sstream> <string> <unordered_map> <unordered_set> <vector>)
kiln_precompiled_headers(kiln_std_pch HEADERS ${kiln_common_headers} USES kiln_options)
if(KILN_QUICK_BUILD)
  kiln_precompiled_headers(kiln_light_std_pch HEADERS ${kiln_common_headers} USES kiln_options kiln_light_optimisation)
endif()

# kiln_layer(name [KERNELS] [ABOVE layer...] [USES library...])
# Compiles the folder `name` into kiln. It sees its own files and the public headers of the layers that it is above,
# so an upward include does not compile. The libraries that it uses stay hidden from the layers above it.
# KERNELS marks a layer with CPU kernels, which even a quick build optimises.
function(kiln_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer KERNELS "" "ABOVE;USES")
  list(TRANSFORM layer_ABOVE PREPEND kiln_)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp ${name}/*.cu)
  kiln_select_sources(sources)
  kiln_join_sources(sources ${name})
  kiln_publish_headers(${name}/include)
  add_library(kiln_${name} OBJECT ${sources})
  target_include_directories(kiln_${name} PUBLIC ${name}/include PRIVATE ${name})
  target_link_libraries(kiln_${name} PUBLIC ${layer_ABOVE} PRIVATE kiln_options ${layer_USES})
  target_link_libraries(kiln PRIVATE kiln_${name})
  if(KILN_QUICK_BUILD AND NOT layer_KERNELS)
    target_link_libraries(kiln_${name} PRIVATE kiln_light_optimisation)
    target_precompile_headers(kiln_${name} REUSE_FROM kiln_light_std_pch)
  else()
    target_precompile_headers(kiln_${name} REUSE_FROM kiln_std_pch)
  endif()
endfunction()
