#include "kiln/detail/tensor_map.h"

#include <bit>

#include "driver_cuda.h"

namespace kiln::detail {
namespace {

/// The driver counts dimensions from the innermost, which has no stride.
TensorMap map_of(int rank, const void* first, const int64_t* sizes, const int64_t* strides, int box_rows) {
  cuuint64_t extents[4] = {}, pitches[3] = {};
  for (int dim = 0; dim < rank; ++dim) extents[dim] = sizes[rank - 1 - dim];
  for (int dim = 1; dim < rank; ++dim) pitches[dim - 1] = extents[dim] == 1 ? 16 : 2 * strides[rank - 1 - dim];
  const cuuint32_t box[] = {64, static_cast<cuuint32_t>(box_rows), 1, 1}, steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  gpu::check_driver(
      gpu::driver().encode_tensor_map(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(first), extents,
                                      pitches, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describing a matrix to the copy engine");
  return std::bit_cast<TensorMap>(map);
}

}  // namespace

TensorMap tensor_map(const void* first, int64_t rows, int64_t columns, int64_t pitch, int box_rows) {
  const int64_t sizes[] = {rows, columns};
  return map_of(2, first, sizes, &pitch, box_rows);
}

TensorMap heads_map(const void* first, const int64_t* sizes, const int64_t* strides, int box_rows) {
  return map_of(4, first, sizes, strides, box_rows);
}

TensorMap pixel_map(const void* first, int64_t images, int64_t channels, PixelWalk down, PixelWalk across,
                    int box_rows) {
  const auto wide = [](int64_t size) { return static_cast<cuuint64_t>(size); };
  const cuuint64_t extents[] = {wide(channels), wide(across.size), wide(down.size), wide(images)};
  const cuuint64_t pitches[] = {2 * extents[0], 2 * extents[0] * extents[1], 2 * extents[0] * extents[1] * extents[2]};
  const int lower[] = {across.first, down.first}, upper[] = {across.overhang(), down.overhang()};
  const cuuint32_t steps[] = {1, static_cast<cuuint32_t>(across.step), static_cast<cuuint32_t>(down.step), 1};
  CUtensorMap map;
  gpu::check_driver(gpu::driver().encode_pixel_map(
                        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(first), extents, pitches, lower,
                        upper, 64, box_rows, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                    "describing images to the copy engine");
  return std::bit_cast<TensorMap>(map);
}

}  // namespace kiln::detail
