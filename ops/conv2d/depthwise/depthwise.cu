// Depthwise convolution of channels-last images: each channel has one filter, which sees that channel alone.
//
// Channels never mix, so a thread keeps to four of them, and a block to a slab that is about one cache line of each
// pixel: threadIdx.x is the place in the slab, and blockIdx.x the slab. A thread takes a run of neighbouring outputs in
// one row, and loads each input under them once. The next threadIdx.y takes the run below, so the rows that they share
// come from the L1 cache.
#include "conv2d/common/add_parts.h"
#include "conv2d/common/images.h"
#include "conv2d/common/tiles.cuh"
#include "conv2d/kernels.h"
#include "view/greatest_offset.h"

namespace kiln::detail::conv {
namespace depthwise {
namespace {

constexpr int most_threads = 128;
constexpr int pack = 4;  // channels

using Sums = cuda::Pack<float, pack>;

/// A pack as it was loaded. Were it kept as 16-bit values, the compiler would part them right after each load that has
/// a condition, and so wait for one load before it starts the next.
template <class T>
struct Loaded {
  static constexpr int count = pack * sizeof(T) / sizeof(uint32_t);
  cuda::Pack<uint32_t, count> words = {};

  __device__ __forceinline__ void load(const T* from) {
    words = cuda::load<count>(reinterpret_cast<const uint32_t*>(from));
  }
  __device__ __forceinline__ Sums values() const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<Sums>(make_uint4(words[0] << 16, words[0] & 0xFFFF0000U, words[1] << 16, words[1] & 0xFFFF0000U));
    } else {
      return cuda::convert_pack<float>(bit_cast<cuda::Pack<T, pack>>(words));
    }
  }
};

/// An `Axis` whose spread is ready to divide by.
struct DividedAxis {
  int in, out, taps, stride, dilation, pad;
  cuda::Divider by_spread;

  static DividedAxis of(const Axis<int>& a) {
    return {a.in, a.out, a.taps, a.stride, a.dilation, a.pad, cuda::Divider(a.spread)};
  }

  /// The input at which an output and a tap meet, or -1 if there is none.
  __device__ __forceinline__ int input_at(int output, int tap) const {
    const int place = output * stride + tap * dilation - pad;
    const auto [input, between] = by_spread(static_cast<uint32_t>(place < 0 ? 0 : place));
    return place >= 0 && between == 0 && static_cast<int>(input) < in && tap < taps ? static_cast<int>(input) : -1;
  }
};

struct Run {
  int image, row, column;
};

struct Problem {
  DividedAxis rows, columns;
  int channels, runs;
  int first_column;  // of each row's first run: 0, or less to put its first tap on an input
  int first_tap, channel_step, row_step, column_step;  // in the weight
  cuda::Divider by_rows, by_runs_in_row;

  __device__ __forceinline__ Run run_at(int index, int length) const {
    const auto [strip, row] = by_rows(static_cast<uint32_t>(index));
    const auto [image, place] = by_runs_in_row(strip);
    return {static_cast<int>(image), static_cast<int>(row), static_cast<int>(place) * length + first_column};
  }
  /// The offset of a run's first output.
  __device__ __forceinline__ int offset_of(const Run& run) const {
    return ((run.image * rows.out + run.row) * columns.out + run.column) * channels;
  }
};

/// The inputs that a run meets under a piece of the filter, `Height` by `Width` taps, in registers. Taps can share a
/// register only if the columns' stride and spread are known when compiling, so a wider piece is the filter's whole
/// width, undilated. A piece that is one tap wide serves any columns.
template <int Height, int Width, int Stride = 1, int Spread = 1>
struct Window {
  static constexpr int height = Height, width = Width, spread = Spread;
  static constexpr int run = Width > 3 ? 8 : 4;
  static constexpr int span = inputs_under(run, Width, Stride, Spread);
  /// How many blocks the registers of a multiprocessor hold; for the weight's gradient, one fewer.
  static constexpr int resident = Height * span > 18 ? 3 : 4;

  /// Calls `meet(r, s, i, inputs)` for tap (r, s) of the piece that starts at tap (top, left) and output i of the run.
  template <class T, class Meet>
  static __device__ __forceinline__ void visit(const Problem& p, const T* in, const Run& at, int top, int left,
                                               const Meet& meet) {
    Loaded<T> inputs[Height][span];
    int rows[Height];
    const int first = (at.column * Stride - p.columns.pad) / Spread;
#pragma unroll
    for (int r = 0; r < Height; ++r) {
      rows[r] = p.rows.input_at(at.row, top + r);
      const T* const line = in + (at.image * p.rows.in + rows[r]) * p.columns.in * p.channels;
#pragma unroll
      for (int j = 0; j < span; ++j) {
        const int column = Width == 1 ? p.columns.input_at(at.column + j, left) : first + j;
        if (rows[r] >= 0 && is_below(column, p.columns.in)) inputs[r][j].load(line + column * p.channels);
      }
    }
#pragma unroll
    for (int r = 0; r < Height; ++r) {
      if (rows[r] < 0) continue;
#pragma unroll
      for (int s = 0; s < Width; ++s) {
#pragma unroll
        for (int i = 0; i < run; ++i) {
          const int place = i * Stride + s;
          if (place % Spread == 0) meet(r, s, i, inputs[r][place / Spread].values());
        }
      }
    }
  }
};

__device__ __forceinline__ void add_products(Sums& sums, const Sums& a, const Sums& b, bool counts = true) {
#pragma unroll
  for (int k = 0; k < pack; ++k) {
    const float sum = sums[k] + a[k] * b[k];
    sums[k] = counts ? sum : sums[k];
  }
}

/// The forward pass and the input's gradient. Shared memory holds the slab's filters, as [tap][threadIdx.x].
template <class T, class W>
__global__ void __launch_bounds__(most_threads, W::resident)
    correlate_kernel(const T* in, const T* weight, const T* bias, T* out, const __grid_constant__ Problem p) {
  extern __shared__ Sums filters[];
  const int lane = threadIdx.x, lanes = blockDim.x, group = threadIdx.y, groups = blockDim.y;
  const int channel = (blockIdx.x * lanes + lane) * pack;
  cuda::wait_for_earlier_kernels();

  Sums start = {};
  if (channel < p.channels) {
#pragma unroll
    for (int k = 0; k < pack; ++k) start[k] = bias != nullptr ? convert<float>(bias[channel + k]) : 0.0F;
#pragma unroll 1
    for (int tap = group; tap < p.rows.taps * p.columns.taps; tap += groups) {
      const int offset = p.first_tap + tap / p.columns.taps * p.row_step + tap % p.columns.taps * p.column_step;
      Sums values;
#pragma unroll
      for (int k = 0; k < pack; ++k) values[k] = convert<float>(weight[offset + (channel + k) * p.channel_step]);
      filters[tap * lanes + lane] = values;
    }
  }
  __syncthreads();
  if (channel >= p.channels) return;

#pragma unroll 1
  for (int index = blockIdx.y * groups + group; index < p.runs; index += gridDim.y * groups) {
    const Run at = p.run_at(index, W::run);
    Sums sums[W::run];
#pragma unroll
    for (int i = 0; i < W::run; ++i) sums[i] = start;
#pragma unroll 1
    for (int top = 0; top < p.rows.taps; top += W::height) {
#pragma unroll 1
      for (int left = 0; left < (W::width == 1 ? p.columns.taps : 1); ++left) {
        W::visit(p, in + channel, at, top, left, [&](int r, int s, int i, const Sums& inputs) {
          add_products(sums[i], inputs, filters[((top + r) * p.columns.taps + left + s) * lanes + lane]);
        });
      }
    }
    T* const to = out + p.offset_of(at) + channel;
#pragma unroll
    for (int i = 0; i < W::run; ++i) {
      if (is_below(at.column + i, p.columns.out)) cuda::store(to + i * p.channels, cuda::convert_pack<T>(sums[i]));
    }
  }
}

/// A block sums one piece of the filter (blockIdx.z) over some of the runs, and leaves that in `parts`, as
/// [blockIdx.y][tap][channel].
template <class T, class W>
__global__ void __launch_bounds__(most_threads, W::resident - 1)
    weight_grad_kernel(const T* x, const T* dy, float* parts, const __grid_constant__ Problem p) {
  constexpr int taps = W::height * W::width;
  __shared__ Sums of_thread[taps][most_threads];
  const int lane = threadIdx.x, lanes = blockDim.x, group = threadIdx.y, groups = blockDim.y;
  const int channel = (blockIdx.x * lanes + lane) * pack;
  const int piece = blockIdx.z, across = p.columns.taps / W::width;
  const int top = piece / across * W::height, left = piece % across;
  cuda::wait_for_earlier_kernels();

  Sums sums[taps] = {};
  const int runs = channel < p.channels ? p.runs : 0;
#pragma unroll 1
  for (int index = blockIdx.y * groups + group; index < runs; index += gridDim.y * groups) {
    const Run at = p.run_at(index, W::run);
    const T* const from = dy + p.offset_of(at) + channel;
    const int length = p.columns.out - at.column;
    Loaded<T> gradients[W::run];
#pragma unroll
    for (int i = 0; i < W::run; ++i) {
      if (i < length) gradients[i].load(from + i * p.channels);
    }
    W::visit(p, x + channel, at, top, left, [&](int r, int s, int i, const Sums& inputs) {
      // A zero past the row's end would turn an infinite input into NaN.
      add_products(sums[r * W::width + s], inputs, gradients[i].values(), i < length);
    });
  }

#pragma unroll
  for (int tap = 0; tap < taps; ++tap) of_thread[tap][group * lanes + lane] = sums[tap];
  __syncthreads();
  for (int tap = group; tap < taps; tap += groups) {
    const int r = top + tap / W::width, s = left + tap % W::width;
    if (r >= p.rows.taps || channel >= p.channels) return;
    Sums total = {};
#pragma unroll 4
    for (int each = 0; each < groups; ++each) {
      const Sums term = of_thread[tap][each * lanes + lane];
#pragma unroll
      for (int k = 0; k < pack; ++k) total[k] += term[k];
    }
    cuda::store(parts + ((int64_t{blockIdx.y} * p.rows.taps + r) * p.columns.taps + s) * p.channels + channel, total);
  }
}

constexpr int64_t slab_bytes = 128;
/// The filters of the widest slab then fill 48 KB of shared memory.
constexpr int64_t max_taps = 192;
/// Offsets and places are sums of a few values below these, in 32 bits.
constexpr int64_t max_elements = 1 << 30, max_step = 1 << 12, max_side = 1 << 18, max_channels = 1 << 20;

bool is_packed(const Tensor& images) {
  return has_packed_pixels(images, pack * size_of(images.dtype()), max_elements - 1);
}

bool accepts(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call);
  const bool is_in_class = g.groups == g.in_channels && g.groups == g.out_channels && g.groups % pack == 0 &&
                           g.filter_taps() <= max_taps && x.dtype() != DType::f64;
  const bool is_small =
      g.groups < max_channels && std::max({g.in_height, g.in_width, g.out_height, g.out_width}) < max_side &&
      std::max({g.stride_height, g.stride_width, g.dilation_height, g.dilation_width, g.pad_top, g.pad_left}) <
          max_step;
  return is_in_class && is_small && is_packed(x) && is_packed(y) && greatest_offset(weight) < max_elements &&
         (!call.has_input(2) || call.input(2).is_contiguous());
}

template <class W>
Problem problem_of(const Call& call) {
  const auto shape = correlation_of<int>(call);
  const Axis<int>&rows = shape.rows, &columns = shape.columns;
  const Tensor& weight = operands_of(call).weight;
  const int first_column = (columns.pad % W::spread - W::spread) % W::spread;
  const int runs_in_row = ceil_div(columns.out - first_column, W::run);
  const int row_step = narrow(weight.stride(2)), column_step = narrow(weight.stride(3));
  const bool is_reversed = pass_of(call) == ConvPass::input_grad;
  return {.rows = DividedAxis::of(rows),
          .columns = DividedAxis::of(columns),
          .channels = shape.groups,
          .runs = shape.slices / shape.groups * rows.out * runs_in_row,
          .first_column = first_column,
          .first_tap = is_reversed ? (rows.taps - 1) * row_step + (columns.taps - 1) * column_step : 0,
          .channel_step = narrow(weight.stride(0)),
          .row_step = shape.tap_step * row_step,
          .column_step = shape.tap_step * column_step,
          .by_rows = cuda::Divider(rows.out),
          .by_runs_in_row = cuda::Divider(runs_in_row)};
}

/// Slabs of equal width, and for each as few blocks as take the fewest turns.
cuda::LaunchShape shape_of(const Call& call, const Problem& p, int resident, int64_t pieces) {
  const int64_t packs = p.channels / pack;
  const int64_t slabs = ceil_div(p.channels * static_cast<int64_t>(size_of(call.output().dtype())), slab_bytes);
  const int64_t lanes = ceil_div(packs, slabs), groups = most_threads / lanes;
  const int64_t tiles = ceil_div(int64_t{p.runs}, groups);
  const int64_t room = resident * cuda::multiprocessors(call) / (slabs * pieces);
  return {dim3(slabs, even_piece(tiles, room), pieces), dim3(lanes, groups)};
}

/// Calls `body<T, W>()` with the element type and the best window.
template <ConvPass pass, class Body>
void with_kernel(const Call& call, const Body& body) {
  constexpr int two = pass == ConvPass::input_grad ? 1 : 2, spread = 3 - two;  // a stride of 2, as the pass sees it
  const ConvGeometry g = geometry_of(call);
  const auto is = [&](int width, int stride) {
    return g.filter_width == width && g.stride_width == stride && g.dilation_width == 1;
  };
  with_f32_sums(call.output().dtype(), [&]<class T>() {
    if (is(3, 1)) return body.template operator()<T, Window<3, 3>>();
    if (is(3, 2)) return body.template operator()<T, Window<3, 3, two, spread>>();
    if (is(5, 1)) return body.template operator()<T, Window<1, 5>>();
    if (is(5, 2)) return body.template operator()<T, Window<1, 5, two, spread>>();
    if (is(7, 1)) return body.template operator()<T, Window<1, 7>>();
    body.template operator()<T, Window<3, 1>>();
  });
}

template <ConvPass pass>
void correlate(const Call& call) {
  with_kernel<pass>(call, [&]<class T, class W>() {
    const Problem p = problem_of<W>(call);
    cuda::LaunchShape shape = shape_of(call, p, W::resident, 1);
    shape.shared_bytes = p.rows.taps * p.columns.taps * shape.threads.x * sizeof(Sums);
    cuda::launch_early(call, correlate_kernel<T, W>, shape, call.in<T>(0), call.in<T>(1), call.in<T>(2), call.out<T>(),
                       p);
  });
}

template <class W>
cuda::LaunchShape weight_grad_shape(const Call& call, const Problem& p) {
  return shape_of(call, p, W::resident - 1, (p.rows.taps + W::height - 1) / W::height * (p.columns.taps / W::width));
}

size_t scratch(const Call& call) {
  if (pass_of(call) != ConvPass::weight_grad) return 0;
  size_t parts = 0;
  with_kernel<ConvPass::weight_grad>(
      call, [&]<class T, class W>() { parts = weight_grad_shape<W>(call, problem_of<W>(call)).blocks.y; });
  return parts * call.output().numel() * sizeof(float);
}

void run(const Call& call) {
  if (pass_of(call) == ConvPass::forward) return correlate<ConvPass::forward>(call);
  if (pass_of(call) == ConvPass::input_grad) return correlate<ConvPass::input_grad>(call);
  with_kernel<ConvPass::weight_grad>(call, [&]<class T, class W>() {
    const Problem p = problem_of<W>(call);
    const cuda::LaunchShape shape = weight_grad_shape<W>(call, p);
    cuda::launch_early(call, weight_grad_kernel<T, W>, shape, call.in<T>(0), call.in<T>(1), call.scratch<float>(), p);
    add_parts(call, narrow(shape.blocks.y), PartOrder::by_tap);
  });
}

}  // namespace
}  // namespace depthwise

Kernel depthwise_conv() {
  return {.name = "depthwise",
          .device = DeviceType::cuda,
          .strided = true,
          .accepts = depthwise::accepts,
          .scratch = depthwise::scratch,
          .run = depthwise::run,
          .may_overlap = true};
}

}  // namespace kiln::detail::conv
