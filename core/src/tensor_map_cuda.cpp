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

}  // namespace kiln::detail
