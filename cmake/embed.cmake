# Puts the text of the device headers into the library, so that NVRTC compiles the definitions that nvcc does.

set(kiln_device_headers
  compiler/src/formula/device.cuh
  compiler/src/formula/epilogue.cuh
  compiler/src/formula/held_tile.cuh
  compiler/src/region/device.cuh
  compiler/src/region/held.cuh
  compiler/src/region/products.cuh
  core/include/kiln/detail/host_device.h
  core/include/kiln/detail/tensor_map.h
  core/include/kiln/dtype.h
  core/include/kiln/half.h
  core/include/kiln/kernel/convert.h
  core/include/kiln/kernel/index_error.h
  core/include/kiln/kernel/philox.h
  ops/include/kiln/detail/early_launch.cuh
  ops/include/kiln/detail/elementwise_device.cuh
  ops/include/kiln/detail/loop_array.h
  ops/include/kiln/detail/stores.cuh
  ops/include/kiln/kernel/access.cuh
  ops/include/kiln/kernel/math.h
  ops/attention/hopper/arguments.h
  ops/attention/hopper/kernels.cuh
  ops/attention/hopper/stream.cuh
  ops/conv2d/common/add_parts.cuh
  ops/conv2d/common/cells.cuh
  ops/conv2d/few_channels/forward.cuh
  ops/conv2d/mma/correlate.cuh
  ops/conv2d/mma/mma.cuh
  ops/conv2d/pipelined/arguments.h
  ops/conv2d/pipelined/convolve.cuh
  ops/conv2d/window/correlate.cuh
  ops/conv2d/window/stage.cuh
  ops/conv2d/window/tiling.cuh
  ops/conv2d/window/weight_grad.cuh
  ops/copy/async_copy.cuh
  ops/matmul/gpu/add_parts.cuh
  ops/matmul/gpu/arguments.h
  ops/matmul/gpu/holding_product.cuh
  ops/matmul/gpu/hopper.cuh
  ops/matmul/gpu/matrix_units.cuh
  ops/matmul/gpu/moments.cuh
  ops/matmul/gpu/pipelined_product.cuh
  ops/matmul/gpu/small_product.cuh
  ops/matmul/gpu/tiled_product.cuh
  ops/recurrent/arguments.h
  ops/recurrent/cell.h
  ops/recurrent/gpu/cluster.cuh
  ops/recurrent/gpu/product.cuh
  ops/recurrent/gpu/steps.cuh
  ops/elementwise/nvrtc_std.cuh)
set(kiln_standard_headers cmath cstddef cstdint iosfwd string_view type_traits) # nvrtc_std.cuh stands in for each

# Adds to `target` the definition of kiln::detail::device_headers.
function(kiln_embed_device_headers target)
  set(entries "")
  foreach(header IN LISTS kiln_device_headers)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${header})
    file(READ ${PROJECT_SOURCE_DIR}/${header} text)
    string(REGEX REPLACE "^[a-z]+/(include/)?(.*)$" "\\2" name ${header})
    string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
  endforeach()
  foreach(name IN LISTS kiln_standard_headers)
    string(APPEND entries "{\"${name}\", \"#include <elementwise/nvrtc_std.cuh>\\n\"},\n")
  endforeach()
  file(CONFIGURE OUTPUT generated/device_headers.cpp @ONLY CONTENT [[
#include "kiln/detail/functor_source.h"

std::span<const kiln::detail::rtc::Header> kiln::detail::device_headers() {
  static constexpr rtc::Header headers[] = {@entries@};
  return headers;
}
]])
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated/device_headers.cpp)
endfunction()
