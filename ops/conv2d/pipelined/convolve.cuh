#pragma once

#include "conv2d/pipelined/arguments.h"
#include "matmul/gpu/pipelined_product.cuh"

// A convolution of channels-last images as the pipelined product, for compute capability 9.0. Only NVRTC compiles it.
//
// The matrix of *patches* has a row for each window, and a column for each tap and channel. It is never in memory: the
// copy engine gathers each box of it from the images, with zeros for the padding.
//
//   y = patches(x) weight'       dx = patches(dy) weight, with the taps reversed       dweight = dy' patches(x)
namespace kiln::detail::conv::pipelined {

using hopper::Barrier;
using hopper::Pixel;
using product::Pipeline;
using product::pipelined::Corner;

/// Where window number `window` starts.
__device__ __forceinline__ Pixel start_of(const Arguments& given, unsigned window) {
  const PixelWalk &down = given.down.walk, &across = given.across.walk;
  const unsigned row = window / across.count, image = row / down.count;
  return {static_cast<int>(image), down.first + static_cast<int>(row - image * down.count) * down.step,
          across.first + static_cast<int>(window - row * across.count) * across.step};
}

/// The first of 64 columns of the patches. Each tap's channels are padded with zeros to a multiple of 64.
struct Column {
  int row = 0, column = 0, channel = 0;  // the first two are the tap's

  __device__ __forceinline__ static Column at(const Arguments& given, unsigned column) {
    const unsigned boxes = (given.channels + 63U) / 64, tap = min(column / 64 / boxes, given.taps - 1U);
    const auto row = static_cast<int>(tap / given.filter_width);
    return {row, static_cast<int>(tap) - row * given.filter_width, static_cast<int>(column / 64 % boxes * 64)};
  }

  __device__ __forceinline__ void advance(const Arguments& given) {
    if ((channel += 64) < given.channels) return;
    channel = 0;
    if (++column == given.filter_width) column = 0, ++row;
  }

  __device__ __forceinline__ void copy(unsigned to, const TensorMap& map, const Arguments& given, Pixel start,
                                       Barrier& full) const {
    hopper::copy_pixels(to, map, start, given.down.first_tap + row * given.down.tap_step,
                        given.across.first_tap + column * given.across.tap_step, channel, full);
  }
};

/// For y and dx. The weight is a matrix of [out channels, in channels] for each tap.
template <Pipeline P>
struct RowsOfPatches {
  const Arguments& given;
  Pixel start;
  int left;
  Column next, now = {};

  __device__ __forceinline__ void copy_a(unsigned to, int /*term*/, Barrier& full) {
    now = next;
    now.copy(to, given.product.a, given, start, full);
    next.advance(given);
  }
  __device__ __forceinline__ void copy_b(unsigned to, int /*term*/, Barrier& full) const {
    const int tap = now.row * given.filter_width + now.column;
    if constexpr (P.b_along_lines) {
#pragma unroll
      for (int i = 0; i < P.columns; i += 64)
        hopper::copy_box(to + i * Pipeline::line_bytes, given.product.b, 0, tap, now.channel, left + i, full);
    } else {
      hopper::copy_box(to, given.product.b, 0, tap, left, now.channel, full);
    }
  }
};

/// For dweight, whose terms are the windows.
template <Pipeline P>
struct ColumnsOfPatches : product::pipelined::MatrixLoader<P> {
  const Arguments& patches;
  Column columns[P.columns / 64];

  __device__ __forceinline__ ColumnsOfPatches(const Arguments& arguments, Corner corner)
      : product::pipelined::MatrixLoader<P>{arguments.product, corner}, patches(arguments) {
#pragma unroll
    for (int i = 0; i < P.columns; i += 64) columns[i / 64] = Column::at(arguments, corner.left + i);
  }

  __device__ __forceinline__ void copy_b(unsigned to, int term, Barrier& full) const {
    const Pixel start = start_of(patches, term);
#pragma unroll
    for (int i = 0; i < P.columns; i += 64)
      columns[i / 64].copy(to + i * Pipeline::line_bytes, patches.product.b, patches, start, full);
  }
};

template <class T, class Sum, Pipeline P, class Store>
__device__ __forceinline__ void convolve(const Arguments& given, const Store& store) {
  product::pipelined::Block<T, Sum, P>(given.product).run(store, [&](Corner tile) {
    if constexpr (P.a_along_lines) {
      return ColumnsOfPatches<P>(given, tile);
    } else {
      const Column first = P.is_split ? Column::at(given, blockIdx.y * given.product.product.split_terms) : Column{};
      return RowsOfPatches<P>{given, start_of(given, tile.top), tile.left, first};
    }
  });
}

}  // namespace kiln::detail::conv::pipelined
