#pragma once

#include "conv2d/common/tiles.cuh"
#include "conv2d/direct/direct.h"

// A tile is a rectangle of some channels of an image, which a block copies ("stages") to shared memory once and then
// reads many times. This file says how it lies there, and how it gets there.
//
// A thread owns a strip: one column of the image, several rows tall. The 32 threads of a warp, its lanes, stand side by
// side, so they load and store neighbouring addresses whatever the image's width, padding and alignment.
//
// Shared memory holds a tile as quads, four rows of one column, in the order [channel][row / 4][column]. One 16-byte
// read then brings four values of a strip, neighbouring lanes read neighbouring quads with no bank conflict, and a
// step to the filter's next column is a step of one quad. Only the filter's height has to be known to the compiler.
//
// A tile is always f32, so the arithmetic is compiled once for all dtypes.
namespace kiln::detail::conv::direct {

/// How many quads a thread requests from global memory before it waits for the first. Chosen: more of them hide more of
/// that wait, but each takes 4 registers.
inline constexpr int quads_in_flight = 10;
/// The shared memory that a block may use: what every GPU grants without being asked. Four such blocks fit in 228 KB.
inline constexpr int shared_budget = 48 * 1024;

inline constexpr int quad_rows = 4;
using Quad = cuda::Pack<float, quad_rows>;

template <class T>
__device__ __forceinline__ Quad widen(const T* values) {
  return {{values[0], values[1], values[2], values[3]}};
}

template <int N>
using Constant = std::integral_constant<int, N>;

/// Calls `body(Constant<value>{})` for a value from 1 to `Max`, so that the body can unroll a loop of that length.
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

/// How many output channels a thread keeps in registers, all served by each pixel that it reads: 1, 3 or 4, whichever
/// leaves fewest idle. Every count is another kernel to compile, so these are chosen: for grey, colour and the rest.
constexpr int channels_per_thread(int channels) {
  if (channels == 1) return 1;
  return ceil_div(channels, 3) * 3 < ceil_div(channels, 4) * 4 ? 3 : 4;
}

/// Divides any number below 2^31, and gives plain ints.
__device__ __forceinline__ cuda::Divider::Result<int> split(unsigned n, const cuda::Divider& by) {
  const auto result = by(n);
  return {static_cast<int>(result.quotient), static_cast<int>(result.remainder)};
}

__device__ __forceinline__ Cell<int> split(unsigned n, const Grid& grid) {
  const auto cell = grid(n);
  return {static_cast<int>(cell.plane), static_cast<int>(cell.row), static_cast<int>(cell.column)};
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
using SmallGrid = GridOf<SmallDivider>;

/// `pointer + count` in global memory, in one or two instructions. Written plainly, a chain of such sums is regrouped
/// by the compiler into indices that it scales again for every access, at about twice the cost.
template <class T>
__device__ __forceinline__ T* advance(T* pointer, int count) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(count), "n"(sizeof(T)));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

/// The tensors of a forward pass or an input gradient. `T` is void for a kernel that learns the dtype as it runs.
template <class T>
struct Tensors {
  const T *in, *weight, *bias;
  T* out;
};

template <class T>
Tensors<T> tensors_of(const Call& call) {
  const auto data = [&](size_t i) {
    return call.has_input(i) ? static_cast<const T*>(call.input(i).raw_data()) : nullptr;
  };
  return {data(0), data(1), data(2), static_cast<T*>(call.output().raw_data())};
}

/// The first output of a block, a warp or a thread.
struct Corner {
  int slice, channel, row, column;
};

/// The output, cut along each of its four dimensions into tiles, which are numbered with the channels innermost. Tiles
/// that read the same pixels thus run at the same time, and meet in the L2 cache.
struct OutputTiles {
  cuda::Divider by_channels;
  Grid places;
  cuda::Divider by_groups;

  OutputTiles() = default;
  OutputTiles(int channel_tiles, int down, int across, int groups)
      : by_channels(channel_tiles), places(down, across), by_groups(groups) {}

  /// Where a tile lies, counted in tiles.
  __device__ __forceinline__ Corner operator[](unsigned number) const {
    const auto [place, channel] = split(number, by_channels);
    const auto [slice, row, column] = split(place, places);
    return {slice, channel, row, column};
  }
  __device__ __forceinline__ int group_of(int slice) const { return split(slice, by_groups).remainder; }
};

/// The size of a tile's planes, one for each channel, in shared memory, and of the images that they are cut from.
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
        if (is_below(at.row + i, height)) *to = convert<T>(sums[k][i]);
      }
    }
  }
}

}  // namespace kiln::detail::conv::direct
