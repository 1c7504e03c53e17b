// Depthwise convolution in any layout, with filters of any size, stride and dilation.
//
// A block takes 32 channels of a tile of outputs. It copies the inputs under them, the window, to shared memory as
// [place][channel], walking whichever way the tensor lies. There a lane has one channel, and a warp a run of 8 outputs
// of one row. Taps that lie a stride apart, a strand, meet the same inputs shifted by one, so each further tap of a
// strand costs one input and one weight for 8 products.
//
// Shared memory holds the window, the tile of outputs, and the filters or their gradients.
#include "conv2d/depthwise/tiles.h"

#include "conv2d/common/add_parts.h"
#include "conv2d/common/tiles.cuh"

namespace kiln::detail::conv::depthwise_tiles {
namespace {

/// A tensor of rank 4.
template <class T>
struct Planes {
  T* data;
  int first, image_step, channel_step, row_step, column_step;
  int images, rows, columns;
};

/// So many images, rows and columns of shared memory.
struct Box {
  Grid cells;
  int places;
};

struct Problem : Tiling {
  Box window, outputs, filter;
  Grid corners, runs, pieces_by_strand;
  cuda::Divider by_row_spread, by_column_spread, by_shares;
};

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.y); }

__device__ __forceinline__ Cell<int> cell_of(const Grid& grid, unsigned number) {
  const auto [plane, row, column] = grid(number);
  return {static_cast<int>(plane), static_cast<int>(row), static_cast<int>(column)};
}

/// The block's channels of a box of a tensor, beside their places in shared memory. In a turn a warp takes 32 places,
/// of which each lane finds one. Then the lanes follow the memory, along the channels or along the places.
template <class T>
class Part {
 public:
  __device__ Part(const Planes<T>& planes, const Box& box, Cell<int> corner, int channels)
      : planes_(planes), box_(box), corner_(corner), channels_(channels - static_cast<int>(blockIdx.y) * lanes) {}

  /// What lies outside the image is zero, and channels past the last repeat it. Loads with no condition all start
  /// before the first is stored. Two copies share the warps if they number them from opposite ends.
  __device__ __forceinline__ void copy_to(float* shared, int own_warp) const {
    for_each_turn(own_warp, [&](int first, int own) {
      std::remove_const_t<T> values[lanes];
      if (planes_.channel_step == 1) {
        const T* const from = data() + min(lane(), channels_ - 1);
        const unsigned exists = __ballot_sync(~0U, own >= 0);
#pragma unroll
        for (int i = 0; i < lanes; ++i) values[i] = from[__shfl_sync(~0U, max(own, 0), i)];
#pragma unroll
        for (int i = 0; i < lanes; ++i) {
          const float value = (exists >> i & 1) != 0 ? convert<float>(values[i]) : 0.0F;
          if (i < box_.places - first) shared[(first + i) * line + lane()] = value;
        }
      } else if (first + lane() < box_.places) {
        const T* const from = data() + max(own, 0);
#pragma unroll
        for (int i = 0; i < lanes; ++i) values[i] = from[min(i, channels_ - 1) * planes_.channel_step];
#pragma unroll
        for (int i = 0; i < lanes; ++i)
          shared[(first + lane()) * line + i] = own >= 0 ? convert<float>(values[i]) : 0.0F;
      }
    });
  }

  __device__ __forceinline__ void copy_from(const float* shared) const {
    for_each_turn(warp(), [&](int first, int own) {
      if (planes_.channel_step == 1) {
        T* const to = data() + lane();
        const int count = min(box_.places - first, lanes), dead = lane() < channels_ ? 0 : -1;
#pragma unroll 8
        for (int i = 0; i < count; ++i) {
          const int offset = __shfl_sync(~0U, own, i) | dead;
          const T value = convert<T>(shared[(first + i) * line + lane()]);
          if (offset >= 0) to[offset] = value;
        }
      } else if (own >= 0) {
        T* const to = data() + own;
#pragma unroll 8
        for (int i = 0; i < min(channels_, lanes); ++i)
          to[i * planes_.channel_step] = convert<T>(shared[(first + lane()) * line + i]);
      }
    });
  }

 private:
  __device__ __forceinline__ T* data() const {
    return planes_.data + static_cast<int>(blockIdx.y) * lanes * planes_.channel_step;
  }

  /// Calls `body(first, offset)` with a turn's first place, and the offset of the lane's own, or -1 if it has none.
  template <class Body>
  __device__ __forceinline__ void for_each_turn(int own_warp, const Body& body) const {
#pragma unroll 1
    for (int first = own_warp * lanes; first < box_.places; first += warps * lanes) {
      const Cell<int> cell = cell_of(box_.cells, first + lane());
      const int image = corner_.plane + cell.plane, row = corner_.row + cell.row, column = corner_.column + cell.column;
      const bool exists = first + lane() < box_.places && image < planes_.images && is_below(row, planes_.rows) &&
                          is_below(column, planes_.columns);
      const int offset = image * planes_.image_step + row * planes_.row_step + column * planes_.column_step;
      body(first, exists ? planes_.first + offset : -1);
    }
  }

  const Planes<T>& planes_;
  const Box& box_;
  Cell<int> corner_;
  int channels_;
};

/// A tile's first output, and the first input of its window.
struct Tile {
  __device__ Tile(const Problem& p, unsigned number) {
    const Cell<int> cell = cell_of(p.corners, number);
    output = {cell.plane * p.images, cell.row * p.rows.tile, cell.column * p.columns.tile};
    input = {output.plane, p.rows.first_input + cell.row * p.rows.tile_step,
             p.columns.first_input + cell.column * p.columns.tile_step};
  }

  Cell<int> output, input;
};

/// A run's first output among the tile's, the first tap that meets an input there, and that input in the window.
struct Run {
  __device__ __forceinline__ Run(const Problem& p, const Tile& tile, int number) {
    const Cell<int> cell = cell_of(p.runs, number);
    const auto [stretch, phase] = p.by_column_spread(static_cast<uint32_t>(cell.column));
    const int column = static_cast<int>(stretch) * run * p.columns.spread + static_cast<int>(phase);
    const auto meet = [](const TiledAxis& axis, const cuda::Divider& by_spread, int output, int& tap) {
      const int place = output * axis.stride + axis.shift;
      const auto input = static_cast<int>(by_spread(static_cast<uint32_t>(place + axis.spread - 1)).quotient);
      tap = input * axis.spread - place;
      return input;
    };
    const int window_row = cell.plane * p.rows.window + meet(p.rows, p.by_row_spread, cell.row, row_tap);
    input = window_row * p.columns.window + meet(p.columns, p.by_column_spread, column, column_tap);
    output = (cell.plane * p.rows.tile + cell.row) * p.columns.tile + column;
    const bool exists = tile.output.plane + cell.plane < p.batch && tile.output.row + cell.row < p.rows.out;
    columns_left = exists ? p.columns.out - tile.output.column - column : 0;
  }

  /// Each lane finds one run, and tells the others.
  __device__ __forceinline__ Run of_lane(int number) const {
    Run other = *this;
    for (int* member : {&other.output, &other.input, &other.row_tap, &other.column_tap, &other.columns_left})
      *member = __shfl_sync(~0U, *member, number);
    return other;
  }

  int output, input, row_tap, column_tap, columns_left;
};

/// Calls `meet(k, input)` for each of a strand's taps from `tap` up to `end`, where k counts them modulo `run`, and
/// `input(i)` is what output i meets there. The inputs take turns in the registers.
template <class Meet>
__device__ __forceinline__ void slide(const TiledAxis& columns, const float* from, int tap, int end, const Meet& meet) {
  const int step = columns.stride * line;
  float inputs[run];
#pragma unroll
  for (int i = 0; i < run - 1; ++i, from += step) inputs[i] = *from;
#pragma unroll 1
  while (tap < end) {
#pragma unroll
    for (int k = 0; k < run; ++k, from += step, tap += columns.strand_step) {
      if (tap >= end) break;
      inputs[(k + run - 1) % run] = *from;
      meet(k, tap, [&](int i) { return inputs[(k + i) % run]; });
    }
  }
}

/// The forward pass and the input's gradient.
template <class T>
__global__ void __launch_bounds__(lanes* warps, most_resident)
    correlate_kernel(const __grid_constant__ Planes<const T> in, const __grid_constant__ Planes<const T> weight,
                     const T* bias, const __grid_constant__ Planes<T> out, const __grid_constant__ Problem p) {
  extern __shared__ float window[];
  float *const outputs = window + p.window.places * line, *const filters = outputs + p.outputs.places * line;
  const Tile tile(p, blockIdx.x);
  const int channel = static_cast<int>(blockIdx.y) * lanes + lane();
  cuda::wait_for_earlier_kernels();

  const float start = bias != nullptr && channel < p.channels ? convert<float>(bias[channel]) : 0.0F;
  Part(weight, p.filter, {}, p.channels).copy_to(filters, warps - 1 - warp());
  Part(in, p.window, tile.input, p.channels).copy_to(window, warp());
  const Run found(p, tile, lane());
  __syncthreads();
#pragma unroll 1
  for (int number = warp(); number < p.runs_in_tile(); number += warps) {
    const Run own = found.of_lane(number);
    if (own.columns_left <= 0) continue;
    float sums[run];
#pragma unroll
    for (float& sum : sums) sum = start;
    const float* from = window + own.input * line + lane();
#pragma unroll 1
    for (int row = own.row_tap; row < p.rows.taps; row += p.rows.spread) {
      const float* const factors = filters + row * p.columns.taps * line + lane();
#pragma unroll 1
      for (int strand = 0; strand < p.columns.strands; ++strand) {
        slide(p.columns, from + strand * p.columns.dilation * line, own.column_tap + strand, p.columns.taps,
              [&](int /*k*/, int tap, const auto& input) {
                const float factor = factors[tap * line];
#pragma unroll
                for (int i = 0; i < run; ++i) sums[i] += input(i) * factor;
              });
      }
      from += p.rows.dilation * p.columns.window * line;
    }
#pragma unroll
    for (int i = 0; i < run; ++i) outputs[(own.output + i * p.columns.spread) * line + lane()] = sums[i];
  }
  __syncthreads();
  Part(out, p.outputs, tile.output, p.channels).copy_from(outputs);
}

/// Adds to `totals` the gradients of a piece's taps, over every so many of a tile's runs.
__device__ __forceinline__ void sum_piece(const Problem& p, const Run& found, const float* window, const float* dy,
                                          float* totals, int piece, int share) {
  const auto [stretch, strand, row] = cell_of(p.pieces_by_strand, piece);
  const int first = stretch * run * p.columns.strand_step + strand;
  const int end = min(first + run * p.columns.strand_step, p.columns.taps);
  window += (row * p.rows.dilation * p.columns.window + first * p.columns.dilation) * line + lane();
  float sums[run] = {};
#pragma unroll 1
  for (int number = share; number < p.runs_in_tile() && first < end; number += p.shares) {
    const Run own = found.of_lane(number);
    if (own.columns_left <= 0) continue;
    float gradients[run];
#pragma unroll
    for (int i = 0; i < run; ++i) gradients[i] = dy[(own.output + i) * line + lane()];
    slide(p.columns, window + own.input * line, first, end, [&](int k, int /*tap*/, const auto& input) {
#pragma unroll
      for (int i = 0; i < run; ++i) {
        if (i < own.columns_left) sums[k] += input(i) * gradients[i];  // a zero would turn an infinite input into NaN
      }
    });
  }
#pragma unroll
  for (int k = 0; k < run; ++k) {
    const int tap = first + k * p.columns.strand_step;
    if (tap < end) totals[(share * p.filter.places + row * p.columns.taps + tap) * line + lane()] += sums[k];
  }
}

/// A block sums over some of the tiles, and leaves that in `parts`, as [blockIdx.x][tap][channel].
template <class T>
__global__ void __launch_bounds__(lanes* warps, most_resident)
    weight_grad_kernel(const __grid_constant__ Planes<const T> x, const __grid_constant__ Planes<const T> dy,
                       float* parts, const __grid_constant__ Problem p) {
  extern __shared__ float window[];
  float *const outputs = window + p.window.places * line, *const totals = outputs + p.outputs.places * line;
  for (int i = warp(); i < p.shares * p.filter.places; i += warps) totals[i * line + lane()] = 0;
  cuda::wait_for_earlier_kernels();

#pragma unroll 1
  for (int number = static_cast<int>(blockIdx.x); number < p.tiles; number += static_cast<int>(gridDim.x)) {
    const Tile tile(p, number);
    Part(x, p.window, tile.input, p.channels).copy_to(window, warp());
    Part(dy, p.outputs, tile.output, p.channels).copy_to(outputs, warps - 1 - warp());
    const Run found(p, tile, lane());
    __syncthreads();
#pragma unroll 1
    for (int task = warp(); task < p.pieces * p.shares; task += warps) {
      const auto [piece, share] = p.by_shares(static_cast<uint32_t>(task));
      sum_piece(p, found, window, outputs, totals, static_cast<int>(piece), static_cast<int>(share));
    }
    __syncthreads();
  }

  const int channel = static_cast<int>(blockIdx.y) * lanes + lane();
  for (int tap = warp(); tap < p.filter.places && channel < p.channels; tap += warps) {
    float total = 0;
    for (int share = 0; share < p.shares; ++share) total += totals[(share * p.filter.places + tap) * line + lane()];
    parts[(int64_t{blockIdx.x} * p.filter.places + tap) * p.channels + channel] = total;
  }
}

template <class T>
Planes<T> planes_of(const Tensor& images) {
  const auto step = [&](int dim) { return images.size(dim) > 1 ? narrow(images.stride(dim)) : 0; };
  const auto size = [&](int dim) { return narrow(images.size(dim)); };
  return {static_cast<T*>(images.raw_data()), 0, step(0), step(1), step(2), step(3), size(0), size(2), size(3)};
}

/// The weight as one image, which the input's gradient takes from its end.
template <class T>
Planes<const T> filters_of(const Call& call) {
  Planes<const T> weight = planes_of<const T>(call.input(1));
  weight.channel_step = weight.image_step;
  if (pass_of(call) != ConvPass::input_grad) return weight;
  weight.first = (weight.rows - 1) * weight.row_step + (weight.columns - 1) * weight.column_step;
  weight.row_step = -weight.row_step;
  weight.column_step = -weight.column_step;
  return weight;
}

}  // namespace

void launch(const Call& call, const Tiling& t) {
  const auto box = [&](int images, int TiledAxis::*side) {
    return Box{Grid(t.rows.*side, t.columns.*side), images * t.rows.*side * t.columns.*side};
  };
  const Problem p{t,
                  box(t.images, &TiledAxis::window),
                  box(t.images, &TiledAxis::tile),
                  box(1, &TiledAxis::taps),
                  Grid(t.rows.tiles, t.columns.tiles),
                  Grid(t.rows.tile, t.columns.tile / run),
                  Grid(t.columns.strands, t.rows.taps),
                  cuda::Divider(t.rows.spread),
                  cuda::Divider(t.columns.spread),
                  cuda::Divider(t.shares)};
  const cuda::LaunchShape shape{dim3(t.blocks, t.slabs()), dim3(lanes, warps), t.shared_bytes()};
  with_f32_sums(call.output().dtype(), [&]<class T>() {
    const Planes<const T> in = planes_of<const T>(call.input(0));
    if (pass_of(call) != ConvPass::weight_grad) {
      return cuda::launch_early(call, correlate_kernel<T>, shape, in, filters_of<T>(call), call.in<T>(2),
                                planes_of<T>(call.output()), p);
    }
    cuda::launch_early(call, weight_grad_kernel<T>, shape, in, planes_of<const T>(call.input(1)), call.scratch<float>(),
                       p);
    add_parts(call, t.blocks, PartOrder::by_tap);
  });
}

}  // namespace kiln::detail::conv::depthwise_tiles
