#pragma once

#include <algorithm>
#include <type_traits>

#include "conv2d/direct/direct.h"
#include "kiln/kernel/cuda.cuh"

// In the tiled kernels a thread owns a strip: one column of the image, several rows tall. The lanes of a warp stand
// side by side, so each global load and store is coalesced whatever the image's width, padding and alignment.
//
// Shared memory holds a tile as quads, four rows of one column, in the order [plane][row / 4][column]. One 16-byte
// read then brings four values of a strip, neighbouring lanes read neighbouring quads with no bank conflict, and a
// step to the filter's next column is a step of one quad. Only the filter's height has to be known to the compiler.
//
// A tile is always f32, so the arithmetic is compiled once for all dtypes.
namespace kiln::detail::direct {

/// How many quads a thread requests from global memory before it waits for the first.
inline constexpr int quads_in_flight = 10;
/// The shared memory that a block may use. Four such blocks fit in a multiprocessor of an H100.
inline constexpr int shared_budget = 48 * 1024;

inline constexpr int quad_rows = 4;
using Quad = cuda::Pack<float, quad_rows>;

template <class T>
__device__ __forceinline__ Quad widen(const T* values) {
  return {{values[0], values[1], values[2], values[3]}};
}

template <int N>
using Constant = std::integral_constant<int, N>;

/// Calls `body(Constant<value>{})` for a value from 1 to `Max`.
template <int Max, class Body>
__device__ __forceinline__ void with_constant(int value, const Body& body) {
  if constexpr (Max > 1) {
    if (value < Max) return with_constant<Max - 1>(value, body);
  }
  body(Constant<Max>{});
}

/// Calls `body(T{})` with the element type of f32, f16 or bf16.
template <class Body>
__device__ __forceinline__ void with_element(DType dtype, const Body& body) {
  if (dtype == DType::f32) return body(float{});
  if (dtype == DType::f16) return body(Half{});
  body(BFloat16{});
}

/// How many neighbouring inputs lie under this many outputs, at most.
KILN_HOST_DEVICE constexpr int inputs_under(int outputs, int taps, int stride, int spread = 1) {
  return ((outputs - 1) * stride + taps - 1) / spread + 1;
}

/// The size of the pieces when `total` is cut into as few as possible of at most `most`, and evenly.
constexpr int even_piece(int total, int most) { return ceil_div(total, ceil_div(total, std::max(most, 1))); }

/// How many output channels a thread keeps in registers: 1, 3 or 4, whichever leaves fewest idle.
constexpr int channels_per_thread(int channels) {
  if (channels == 1) return 1;
  return ceil_div(channels, 3) * 3 < ceil_div(channels, 4) * 4 ? 3 : 4;
}

/// Divides any number below 2^31, and gives plain ints.
__device__ __forceinline__ cuda::Divider::Result<int> split(unsigned n, const cuda::Divider& by) {
  const auto result = by(n);
  return {static_cast<int>(result.quotient), static_cast<int>(result.remainder)};
}

/// Divides with one multiplication where the number times the divisor is below 2^31, as for all counts within a block.
class SmallDivider {
 public:
  SmallDivider() = default;
  explicit SmallDivider(int divisor)
      : divisor_(divisor), multiplier_(static_cast<unsigned>(ceil_div(int64_t{1} << 31, divisor))) {}

  __device__ __forceinline__ cuda::Divider::Result<int> operator()(unsigned n) const {
    const auto quotient = static_cast<int>(__umulhi(2 * n, multiplier_));
    return {quotient, static_cast<int>(n) - quotient * divisor_};
  }

 private:
  int divisor_ = 1;
  unsigned multiplier_ = 1U << 31;
};

/// `pointer + count` in global memory, in one or two instructions. Written plainly, a chain of such sums is regrouped
/// by the compiler into indices that it scales again for every access, at about twice the cost.
template <class T>
__device__ __forceinline__ T* advance(T* pointer, int count) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(count), "n"(sizeof(T)));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

/// The size of a tile's planes in shared memory, and of the images that they are cut from.
struct TileShape {
  int quads, columns;
  int image_rows, image_columns;
  SmallDivider by_columns, by_plane_quads;
  // What a new line of quads, and a new plane, add to the distance between a quad's number and its place in the image.
  unsigned line_skip, plane_skip;

  TileShape() = default;
  TileShape(int tile_rows, int tile_columns, int rows_of_image, int columns_of_image)
      : quads(ceil_div(tile_rows, quad_rows)),
        columns(tile_columns),
        image_rows(rows_of_image),
        image_columns(columns_of_image),
        by_columns(columns),
        by_plane_quads(plane_quads()),
        line_skip(static_cast<unsigned>(image_columns) * quad_rows - columns),
        plane_skip(static_cast<unsigned>(image_columns) * (image_rows - quads * quad_rows)) {}

  KILN_HOST_DEVICE int plane_quads() const { return quads * columns; }
  KILN_HOST_DEVICE int image_pixels() const { return image_rows * image_columns; }
  int plane_bytes() const { return plane_quads() * static_cast<int>(sizeof(Quad)); }
};

/// Where a tile lies in a contiguous tensor: in `planes` consecutive images, with its corner at (top, left).
struct TilePlace {
  int64_t first_plane;
  int planes, top, left;
};

/// Copies up to `Quads` quads, a block's threads apart. Each is requested before the next and stored after it, so all
/// the loads are in flight before the first conversion or store has to wait for one.
template <int Quads, bool IsInside, class T>
__device__ __forceinline__ void copy_quads(Quad* tile, const T* corner, const TileShape& shape, const TilePlace& place,
                                           int index) {
  if (index >= place.planes * shape.plane_quads()) return;
  const auto [line, tile_column] = shape.by_columns(index);
  const int plane = shape.by_plane_quads(index).quotient;
  // Unsigned, so that one comparison checks both edges.
  const unsigned height = shape.image_rows, width = shape.image_columns;
  const unsigned row = place.top + (line - plane * shape.quads) * quad_rows, column = place.left + tile_column;
  const T* from = advance(corner, static_cast<int>(index + line * shape.line_skip + plane * shape.plane_skip));
  T values[quad_rows];
#pragma unroll
  for (int i = 0; i < quad_rows; ++i, from = advance(from, shape.image_columns)) {
    values[i] = IsInside || (column < width && row + i < height) ? *from : T{};
  }
  if constexpr (Quads > 1)
    copy_quads<Quads - 1, IsInside>(tile, corner, shape, place, index + static_cast<int>(blockDim.x));
  cuda::store(tile[index].values, widen(values));
}

/// The whole block copies a tile to shared memory, with zeros beyond the image's edges. Most tiles of a large image
/// touch no edge, and skip the checks. The caller sets the barriers.
template <class T>
__device__ __forceinline__ void stage_tile(Quad* tile, const T* tensor, const TileShape& shape,
                                           const TilePlace& place) {
  const T* corner = tensor + (place.first_plane * shape.image_rows + place.top) * shape.image_columns + place.left;
  const bool is_inside = place.top >= 0 && place.top + shape.quads * quad_rows <= shape.image_rows && place.left >= 0 &&
                         place.left + shape.columns <= shape.image_columns;
  const int count = place.planes * shape.plane_quads(), step = quads_in_flight * static_cast<int>(blockDim.x);
#pragma unroll 1
  for (int index = static_cast<int>(threadIdx.x); index < count; index += step) {
    if (is_inside) {
      copy_quads<quads_in_flight, true>(tile, corner, shape, place, index);
    } else {
      copy_quads<quads_in_flight, false>(tile, corner, shape, place, index);
    }
  }
}

/// `Rows` values of one column, read into registers from the quad `top` and those below it, `pitch` quads apart.
template <int Rows>
struct Strip {
  Quad quads[ceil_div(Rows, quad_rows)];

  __device__ __forceinline__ Strip(const Quad* top, int pitch) {
#pragma unroll
    for (int i = 0; i < ceil_div(Rows, quad_rows); ++i) quads[i] = cuda::load<quad_rows>(top[i * pitch].values);
  }
  __device__ __forceinline__ float operator[](int row) const { return quads[row / quad_rows][row % quad_rows]; }
};

/// The first output of a block, or of a thread.
struct Corner {
  int slice, channel, row, column;
};

/// Writes what exists of a thread's strips, whose column is inside the output.
template <class T, int Channels, int Rows>
__device__ __forceinline__ void store_strips(const float (&sums)[Channels][Rows], T* out, const Correlation<int>& shape,
                                             const Corner& at) {
  const int height = shape.rows.out, width = shape.columns.out;
  T* top =
      out + (int64_t{at.slice} * shape.out_channels + at.channel) * (height * width) + (at.row * width + at.column);
  const bool is_whole = at.row >= 0 && at.row + Rows <= height;
#pragma unroll
  for (int k = 0; k < Channels; ++k, top = advance(top, height * width)) {
    if (at.channel + k >= shape.out_channels) break;
    T* to = top;
    if (is_whole) {
#pragma unroll
      for (int i = 0; i < Rows; ++i, to = advance(to, width)) *to = convert<T>(sums[k][i]);
    } else {
#pragma unroll
      for (int i = 0; i < Rows; ++i, to = advance(to, width)) {
        if (static_cast<unsigned>(at.row + i) < static_cast<unsigned>(height)) *to = convert<T>(sums[k][i]);
      }
    }
  }
}

/// How many blocks with this much shared memory a multiprocessor holds.
inline int blocks_that_fit(const Call& call, size_t shared_bytes) {
  constexpr size_t reserved_bytes = 1024;  // what the driver takes for each block
  return static_cast<int>((gpu::properties(call.device()).max_shared_bytes + reserved_bytes) /
                          (shared_bytes + reserved_bytes));
}

}  // namespace kiln::detail::direct
