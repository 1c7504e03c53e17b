// The first layer of a network: a few input channels, and many output channels that lie channels-last. Its time goes
// in writing y or reading dy, which here move once, in packs of neighbouring channels.
//
// A block takes tiles of consecutive output pixels, counted through the whole batch. It gathers the few values under
// each pixel into shared memory as [tap][pixel], in f32. That hides strides, padding and dilation from the arithmetic.
#include "conv2d/common/add_parts.h"
#include "conv2d/common/images.h"
#include "conv2d/common/tiles.cuh"
#include "conv2d/kernels.h"

namespace kiln::detail::conv {
namespace few_channels {
namespace {

constexpr int threads = 128;
constexpr int tile = threads;  // pixels
constexpr int max_taps = 36;   // over all input channels
constexpr int max_channels = 256;

struct Tap {
  int row, column;  // from the patch's corner
  int in_x, in_weight;
};

struct Problem {
  int taps, channels, pixels, tiles;
  int in_height, in_width, stride_height, stride_width, pad_top, pad_left;
  int image_step, row_step, column_step;  // in x
  int filter_step;                        // in the weight
  Grid outputs;
  cuda::Divider by_channels, by_lanes;
  int lanes;  // the threads that share a pixel
  Tap tap[max_taps];
};

/// Fills this thread's column of the tile that starts at pixel `first`. Past the last pixel it is zeros.
template <class T>
__device__ __forceinline__ void gather_patches(const Problem& p, const T* x, int first, float* patches) {
  const int thread = static_cast<int>(threadIdx.x);
  const bool exists = first + thread < p.pixels;
  const auto [image, row, column] = p.outputs(static_cast<uint32_t>(exists ? first + thread : 0));
  const int top = static_cast<int>(row) * p.stride_height - p.pad_top;
  const int left = static_cast<int>(column) * p.stride_width - p.pad_left;
  const int corner = static_cast<int>(image) * p.image_step + top * p.row_step + left * p.column_step;

  constexpr int together = 9;  // loads in flight
  static_assert(max_taps % together == 0);
  for (int start = 0; start < p.taps; start += together) {
    T values[together];
#pragma unroll
    for (int i = 0; i < together; ++i) {
      const Tap& tap = p.tap[start + i];
      const bool inside = exists && is_below(top + tap.row, p.in_height) && is_below(left + tap.column, p.in_width);
      values[i] = inside ? x[corner + tap.in_x] : T{};
    }
#pragma unroll
    for (int i = 0; i < together; ++i) {
      if (start + i < p.taps) patches[(start + i) * tile + thread] = convert<float>(values[i]);
    }
  }
}

/// A thread sums 8 pixels of one 16-byte pack of channels. Shared memory holds the patches, and then the weight as
/// [tap][channel] with the bias as a last tap, in the order in which neighbouring threads read neighbouring fours.
template <class T>
__global__ void __launch_bounds__(threads)
    forward_kernel(const T* x, const T* weight, const T* bias, T* y, bool has_relu, const __grid_constant__ Problem p) {
  constexpr int pack = cuda::pack_size<T>, run = 8;
  extern __shared__ __align__(16) float shared[];
  float* const filters = shared + p.taps * tile;
  cuda::wait_for_earlier_kernels();

#pragma unroll 3
  for (uint32_t i = threadIdx.x; i < (p.taps + 1) * p.channels; i += threads) {
    const auto [tap, channel] = p.by_channels(i);
    const T* const from = tap < p.taps ? weight + channel * p.filter_step + p.tap[tap].in_weight
                                       : (bias != nullptr ? bias + channel : nullptr);
    const int place = (channel % pack / 4 * p.lanes + channel / pack) * 4 + channel % 4;
    filters[tap * p.channels + place] = from != nullptr ? convert<float>(*from) : 0.0F;
  }
  const auto filters_at = [&](int tap, int lane) {
    cuda::Pack<cuda::Pack<float, 4>, pack / 4> fours;
#pragma unroll
    for (int i = 0; i < pack / 4; ++i) fours[i] = cuda::load<4>(filters + tap * p.channels + (i * p.lanes + lane) * 4);
    return bit_cast<cuda::Pack<float, pack>>(fours);
  };

  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    gather_patches(p, x, index * tile, shared);
    __syncthreads();
    for (uint32_t item = threadIdx.x; item < p.lanes * (tile / run); item += threads) {
      const auto [group, lane] = p.by_lanes(item);
      cuda::Pack<float, pack> sums[run];
#pragma unroll
      for (int i = 0; i < run; ++i) sums[i] = filters_at(p.taps, lane);
#pragma unroll 3
      for (int tap = 0; tap < p.taps; ++tap) {
        const auto values = cuda::load<run>(shared + tap * tile + group * run);
        const auto factors = filters_at(tap, lane);
#pragma unroll
        for (int i = 0; i < run; ++i) {
#pragma unroll
          for (int k = 0; k < pack; ++k) sums[i][k] += values[i] * factors[k];
        }
      }
      const int first = index * tile + group * run;
      T* const to = y + int64_t{first} * p.channels + lane * pack;
#pragma unroll
      for (int i = 0; i < run; ++i) {
        if (has_relu) {
#pragma unroll
          for (int k = 0; k < pack; ++k) sums[i][k] = sums[i][k] < 0 ? 0.0F : sums[i][k];
        }
        if (first + i < p.pixels) cuda::store(to + i * p.channels, cuda::convert_pack<T>(sums[i]));
      }
    }
    __syncthreads();
  }
}

/// Four channels of four pixels of dy, cleared where `y`, if it is given, is not positive. Past the end, zeros.
template <class T>
__device__ __forceinline__ cuda::Pack<cuda::Pack<T, 4>, 4> load_gradients(const Problem& p, const T* dy, const T* y,
                                                                          int first, int lane) {
  const int64_t at = int64_t{first} * p.channels + lane * 4;
  const auto load = [&](const T* from) {
    cuda::Pack<cuda::Pack<T, 4>, 4> packs = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i < p.pixels) packs[i] = cuda::load<4>(from + at + i * p.channels);
    }
    return packs;
  };
  auto gradients = load(dy);
  if (y != nullptr) {
    const auto outputs = load(y);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (convert<float>(outputs[i / 4][i % 4]) <= 0) gradients[i / 4][i % 4] = T{};
    }
  }
  return gradients;
}

/// How many rows of sums a block adds up at a time.
constexpr int rows_together = 7;

/// How many blocks the registers of a multiprocessor hold.
constexpr int resident_blocks(int rows) { return rows <= 10 ? 4 : rows <= 28 ? 3 : 2; }

constexpr size_t weight_grad_shared_bytes(int rows) { return std::max(rows * tile, rows_together * threads * 4) * 4; }

/// A thread keeps the sums of four channels for every tap, and for a further tap of ones, which gives the bias's
/// gradient: `Rows` is more than `taps`. Each block leaves its sums in `parts`, as [block][tap][channel].
template <class T, int Rows>
__global__ void __launch_bounds__(threads, resident_blocks(Rows))
    weight_grad_kernel(const T* x, const T* dy, const T* y, float* parts, const __grid_constant__ Problem p) {
  extern __shared__ __align__(16) float shared[];
  const int thread = static_cast<int>(threadIdx.x), groups = threads / p.lanes;
  const int group = thread / p.lanes, lane = thread % p.lanes;
  const int start = group < groups ? group * 4 : tile;  // threads past the last whole group only gather
  for (int row = p.taps; row < Rows; ++row) shared[row * tile + thread] = 1;
  cuda::wait_for_earlier_kernels();

  cuda::Pack<float, 4> sums[Rows] = {};
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    auto next = load_gradients(p, dy, y, index * tile + start, lane);
    gather_patches(p, x, index * tile, shared);
    __syncthreads();
    for (int pixel = start; pixel < tile; pixel += groups * 4) {
      cuda::Pack<float, 4> gradients[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) gradients[i] = cuda::convert_pack<float>(next[i]);
      if (pixel + groups * 4 < tile) next = load_gradients(p, dy, y, index * tile + pixel + groups * 4, lane);
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const auto values = cuda::load<4>(shared + row * tile + pixel);
#pragma unroll
        for (int i = 0; i < 16; ++i) sums[row][i % 4] += values[i / 4] * gradients[i / 4][i % 4];
      }
    }
    __syncthreads();
  }

  float* const part = parts + int64_t{blockIdx.x} * (p.taps + 1) * p.channels;
#pragma unroll
  for (int first = 0; first < Rows; first += rows_together) {
#pragma unroll
    for (int i = 0; i < rows_together; ++i) {
      if (first + i < Rows) cuda::store(shared + (i * threads + thread) * 4, sums[first + i]);
    }
    __syncthreads();
    for (int i = thread; i < min(rows_together, p.taps + 1 - first) * p.channels; i += threads) {
      const auto [row, channel] = p.by_channels(static_cast<uint32_t>(i));
      float total = 0;
      for (int each = 0; each < groups; ++each) total += shared[row * threads * 4 + each * p.channels + channel];
      part[first * p.channels + i] = total;
    }
    __syncthreads();
  }
}

/// Offsets into x and the weight, and the pixels' numbers, are sums of a few values below this, in 32 bits.
constexpr int64_t max_extent = 1 << 29;

/// A bound on a tensor's offsets, with `margin` rows and columns more.
double reach_of(const Tensor& tensor, int64_t margin) {
  double reach = 0;
  for (int dim = 0; dim < 4; ++dim) {
    const int64_t size = tensor.size(dim) + (dim >= 2 ? margin : 0);
    reach += static_cast<double>(size - 1) * static_cast<double>(std::abs(tensor.stride(dim)));
  }
  return reach;
}

/// Input 2 is the bias in the forward pass, and the relu's output in the gradient.
bool accepts(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call);
  const int64_t margin = 2 * std::max({g.pad_top, g.pad_left, (g.filter_height - 1) * g.dilation_height,
                                       (g.filter_width - 1) * g.dilation_width});
  const bool is_in_class = g.groups == 1 && g.in_channels <= 4 && g.patch_size() <= max_taps &&
                           g.out_channels <= max_channels && x.dtype() != DType::f64 &&
                           g.out_channels * size_of(x.dtype()) % 16 == 0 && x.numel() > 0;
  const bool is_small = margin < max_extent && std::max(g.in_height, g.in_width) < max_extent &&
                        g.batch * g.out_pixels() < max_extent && reach_of(x, margin) < max_extent &&
                        reach_of(weight, 0) < max_extent;
  if (!is_in_class || !is_small || !has_packed_pixels(y, 16)) return false;
  if (call.outputs().size() > 1 && !call.output(1).is_contiguous()) return false;
  if (!call.has_input(2)) return true;
  return pass_of(call) == ConvPass::forward ? call.input(2).is_contiguous() : has_packed_pixels(call.input(2), 16);
}

/// `pack` is how many channels a thread takes.
Problem problem_of(const Call& call, int pack) {
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call);
  const int64_t pixels = g.batch * g.out_pixels();
  Problem p{.taps = narrow(g.patch_size()),
            .channels = narrow(g.out_channels),
            .pixels = narrow(pixels),
            .tiles = narrow(ceil_div(pixels, tile)),
            .in_height = narrow(g.in_height),
            .in_width = narrow(g.in_width),
            .stride_height = narrow(g.stride_height),
            .stride_width = narrow(g.stride_width),
            .pad_top = narrow(g.pad_top),
            .pad_left = narrow(g.pad_left),
            .image_step = narrow(x.stride(0)),
            .row_step = narrow(x.stride(2)),
            .column_step = narrow(x.stride(3)),
            .filter_step = narrow(weight.stride(0)),
            .outputs = Grid(g.out_height, g.out_width),
            .by_channels = cuda::Divider(g.out_channels),
            .by_lanes = cuda::Divider(g.out_channels / pack),
            .lanes = narrow(g.out_channels / pack),
            .tap = {}};
  for (int i = 0; i < p.taps; ++i) {
    const int64_t channel = i / g.filter_taps(), r = i % g.filter_taps() / g.filter_width, s = i % g.filter_width;
    const int64_t row = r * g.dilation_height, column = s * g.dilation_width;
    p.tap[i] = {narrow(row), narrow(column), narrow(channel * x.stride(1) + row * x.stride(2) + column * x.stride(3)),
                narrow(channel * weight.stride(1) + r * weight.stride(2) + s * weight.stride(3))};
  }
  return p;
}

/// As few blocks as take the fewest turns, when `resident` of them run on each multiprocessor.
unsigned blocks_of(const Call& call, int resident) {
  const ConvGeometry g = geometry_of(call);
  return even_piece(narrow(ceil_div(g.batch * g.out_pixels(), tile)), resident * cuda::multiprocessors(call));
}

void forward(const Call& call) {
  with_f32_sums(call.input(0).dtype(), [&]<class T>() {
    const Problem p = problem_of(call, cuda::pack_size<T>);
    const size_t shared_bytes = (p.taps * tile + (p.taps + 1) * p.channels) * sizeof(float);
    cuda::launch_early(call, forward_kernel<T>, {blocks_of(call, sizeof(T) == 2 ? 4 : 6), threads, shared_bytes},
                       call.in<T>(0), call.in<T>(1), call.in<T>(2), call.out<T>(), applies_relu(call), p);
  });
}

/// The rows of sums that a thread keeps. The sizes fit 3 by 3 filters on one, three and four channels.
int rows_for(const Call& call) {
  const int64_t taps = geometry_of(call).patch_size();
  return taps < 10 ? 10 : taps < 28 ? 28 : max_taps + 1;
}

unsigned parts_of(const Call& call) { return blocks_of(call, resident_blocks(rows_for(call))); }

size_t scratch(const Call& call) {
  if (pass_of(call) == ConvPass::forward) return 0;
  const ConvGeometry g = geometry_of(call);
  return parts_of(call) * (g.patch_size() + 1) * g.out_channels * sizeof(float);
}

void run(const Call& call) {
  if (pass_of(call) == ConvPass::forward) return forward(call);
  const Problem p = problem_of(call, 4);
  const unsigned parts = parts_of(call);
  const int rows = rows_for(call);
  with_f32_sums(call.input(0).dtype(), [&]<class T>() {
    const auto kernel = rows == 10   ? weight_grad_kernel<T, 10>
                        : rows == 28 ? weight_grad_kernel<T, 28>
                                     : weight_grad_kernel<T, max_taps + 1>;
    cuda::launch_early(call, kernel, {parts, threads, weight_grad_shared_bytes(rows)}, call.in<T>(0), call.in<T>(1),
                       call.in<T>(2), call.scratch<float>(), p);
  });
  add_parts(call, static_cast<int>(parts), PartOrder::by_tap_then_bias);
}

}  // namespace
}  // namespace few_channels

Kernel few_channels_conv() {
  return {.name = "few_channels",
          .device = DeviceType::cuda,
          .strided = true,
          .accepts = few_channels::accepts,
          .scratch = few_channels::scratch,
          .run = few_channels::run,
          .may_overlap = true};
}

}  // namespace kiln::detail::conv
