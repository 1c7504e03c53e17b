#pragma once

#include <cstdint>

// NVRTC reads this too.
namespace kiln::detail {

/// Describes a matrix to the copy engine of compute capability 9.0, which then moves a whole *box* of it to shared
/// memory for one instruction. A kernel takes it as a `__grid_constant__` argument.
struct alignas(64) TensorMap {
  uint64_t words[16];
};

/// For 16-bit elements, in rows that lie `pitch` elements apart and start at multiples of 16 bytes. A box is 64 columns
/// by `box_rows`, and holds zeros outside the matrix. It lands with the 128-byte swizzle: each 16 bytes of row r move
/// from place i of the row to place i ^ (r % 8). It exists only in a build with CUDA.
TensorMap tensor_map(const void* first, int64_t rows, int64_t columns, int64_t pitch, int box_rows);

/// The same for each matrix of a tensor of [batch, heads, rows, columns], given all four sizes and three strides.
TensorMap heads_map(const void* first, const int64_t* sizes, const int64_t* strides, int box_rows);

/// A walk along one side of an image that has `size` pixels: `count` places, from `first` on, `step` apart.
struct PixelWalk {
  int size, first, count, step;

  /// How far its last place lies past the image's last pixel.
  constexpr int overhang() const { return first + (count - 1) * step - (size - 1); }
};

/// The same for channels-last images with no gaps. A box's rows are pixels: those that the walks reach in turn, on from
/// row to row and from image to image. A step is at most 8, and `first` and the overhang lie from -128 to 127.
TensorMap pixel_map(const void* first, int64_t images, int64_t channels, PixelWalk down, PixelWalk across,
                    int box_rows);

}  // namespace kiln::detail
