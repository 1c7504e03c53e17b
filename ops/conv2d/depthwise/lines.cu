// Depthwise convolution of sequences, with stride 1, in any layout and with filters of any length.
//
// A block copies 32 channels of a stretch of one sequence to shared memory, as [place][channel], walking whichever way
// the tensor lies. There a lane has one channel, and a warp a run of 16 outputs. Neighbouring taps share their inputs,
// so four of them need only 19 loads for 64 products.
#include "conv2d/common/add_parts.h"
#include "conv2d/common/tiles.cuh"
#include "conv2d/kernels.h"
#include "kiln/detail/gpu.h"
#include "view/greatest_offset.h"

namespace kiln::detail::conv {
namespace sequences {
namespace {

constexpr int lanes = 32, warps = 8, run = 16, stretch = warps * run;
constexpr int line = lanes + 1;  // so that neighbouring places lie in other banks too
constexpr int piece = 16;        // the taps whose gradients one block sums

/// A tensor as [sequence, channel, place].
template <class T>
struct Lines {
  T* data;
  int sequence_step, channel_step, place_step, length;
};

struct Problem {
  int channels, taps, dilation, pad;
  int stretches;  // in all sequences
  cuda::Divider by_stretches_in_one;

  /// The inputs under a stretch, for so many taps. Whole groups of four are loaded.
  KILN_HOST_DEVICE int span(int count) const {
    return stretch + (dilation == 1 ? (count + 3) / 4 * 4 - 1 : (count - 1) * dilation);
  }
};

/// Where in a tile of 32 channels a thread copies its `i`th element. Lanes follow the memory.
class Walk {
 public:
  template <class T>
  __device__ explicit Walk(const Lines<T>& lines) : is_across_(lines.channel_step == 1) {}

  __device__ int channel(int i) const { return is_across_ ? threadIdx.x : threadIdx.y + i % 4 * warps; }
  __device__ int place(int i) const { return (is_across_ ? threadIdx.y + i % 4 * warps : threadIdx.x) + i / 4 * lanes; }

 private:
  bool is_across_;
};

/// The block's channels of one sequence, from a place on.
template <class T>
struct Part {
  __device__ Part(const Lines<T>& all, const Problem& p, int sequence, int first_place)
      : lines(all), first(first_place), channels(p.channels - static_cast<int>(blockIdx.y) * lanes) {
    lines.data += sequence * all.sequence_step + static_cast<int>(blockIdx.y) * lanes * all.channel_step;
  }

  __device__ bool has(int channel, int place) const {
    return channel < channels && is_below(first + place, lines.length);
  }
  __device__ T& at(int channel, int place) const {
    return lines.data[channel * lines.channel_step + (first + place) * lines.place_step];
  }

  /// What lies outside is zero. A thread has all its `depth` loads on their way before it stores the first.
  template <int depth>
  __device__ void copy_to(float* tile, int places) const {
    const Walk walk(lines);
#pragma unroll 1
    for (int done = 0; done < places; done += depth * warps) {
      std::remove_const_t<T> values[depth] = {};
#pragma unroll
      for (int i = 0; i < depth; ++i) {
        const int place = done + walk.place(i);
        if (place < places && has(walk.channel(i), place)) values[i] = at(walk.channel(i), place);
      }
#pragma unroll
      for (int i = 0; i < depth; ++i) {
        const int place = done + walk.place(i);
        if (place < places) tile[place * line + walk.channel(i)] = convert<float>(values[i]);
      }
    }
  }

  Lines<T> lines;
  int first, channels;
};

/// Calls `meet(t, inputs)` for each tap `first + t` of a group that is below `taps`, with the 16 inputs that the
/// thread's run meets there.
template <int group, class Meet>
__device__ __forceinline__ void visit(const float* tile, int first, int taps, int dilation, const Meet& meet) {
  const float* const from = tile + (threadIdx.y * run + first * dilation) * line + threadIdx.x;
  float inputs[run + group - 1];
#pragma unroll
  for (int i = 0; i < run + group - 1; ++i) inputs[i] = from[i * line];
#pragma unroll
  for (int t = 0; t < group; ++t) {
    if (first + t < taps) meet(t, inputs + t);
  }
}

/// The forward pass and the input's gradient.
template <class T, int group>
__global__ void __launch_bounds__(lanes* warps, 4)
    correlate_kernel(Lines<const T> in, Lines<const T> weight, const T* bias, Lines<T> out, Problem p) {
  extern __shared__ float tile[];
  float* const filters = tile + p.span(p.taps) * line;
  const auto [sequence, number] = p.by_stretches_in_one(blockIdx.x);
  const Part<T> result(out, p, sequence, number * stretch);
  cuda::wait_for_earlier_kernels();

  const bool has_bias = bias != nullptr && static_cast<int>(threadIdx.x) < result.channels;
  const float start = has_bias ? convert<float>(bias[blockIdx.y * lanes + threadIdx.x]) : 0.0F;
  Part(weight, p, 0, 0).template copy_to<4>(filters, p.taps);
  Part(in, p, sequence, result.first - p.pad).template copy_to<20>(tile, p.span(p.taps));
  __syncthreads();

  float sums[run];
#pragma unroll
  for (int i = 0; i < run; ++i) sums[i] = start;
#pragma unroll 1
  for (int tap = 0; tap < p.taps; tap += group) {
    visit<group>(tile, tap, p.taps, p.dilation, [&](int t, const float* inputs) {
      const float factor = filters[(tap + t) * line + threadIdx.x];
#pragma unroll
      for (int i = 0; i < run; ++i) sums[i] += inputs[i] * factor;
    });
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < run; ++i) tile[(threadIdx.y * run + i) * line + threadIdx.x] = sums[i];
  __syncthreads();

  const Walk walk(out);
#pragma unroll
  for (int i = 0; i < run; ++i) {
    const int channel = walk.channel(i), place = walk.place(i);
    if (result.has(channel, place)) result.at(channel, place) = convert<T>(tile[place * line + channel]);
  }
}

/// A block sums one piece of the filter (blockIdx.z) over some of the stretches, and leaves that in `parts`, as
/// [blockIdx.x][tap][channel].
template <class T, int group>
__global__ void __launch_bounds__(lanes* warps, 3)
    weight_grad_kernel(Lines<const T> x, Lines<const T> dy, float* parts, Problem p) {
  extern __shared__ float tile[];
  const int first = blockIdx.z * piece, taps = min(piece, p.taps - first);
  float* const upstream = tile + p.span(taps) * line;
  cuda::wait_for_earlier_kernels();

  float sums[piece] = {};
#pragma unroll 1
  for (int index = blockIdx.x; index < p.stretches; index += gridDim.x) {
    const auto [sequence, number] = p.by_stretches_in_one(static_cast<uint32_t>(index));
    const int place = number * stretch, length = dy.length - place - threadIdx.y * run;
    Part(x, p, sequence, place + first * p.dilation - p.pad).template copy_to<20>(tile, p.span(taps));
    Part(dy, p, sequence, place).template copy_to<run>(upstream, stretch);
    __syncthreads();
    float gradients[run];
#pragma unroll
    for (int i = 0; i < run; ++i) gradients[i] = upstream[(threadIdx.y * run + i) * line + threadIdx.x];
#pragma unroll
    for (int tap = 0; tap < piece; tap += group) {
      if (tap >= taps) break;
      visit<group>(tile, tap, taps, p.dilation, [&](int t, const float* inputs) {
#pragma unroll
        for (int i = 0; i < run; ++i) {
          if (i < length) sums[tap + t] += inputs[i] * gradients[i];  // a zero would turn an infinite input into NaN
        }
      });
    }
    __syncthreads();
  }

#pragma unroll
  for (int tap = 0; tap < piece; ++tap) tile[(tap * warps + threadIdx.y) * line + threadIdx.x] = sums[tap];
  __syncthreads();
  const int channel = blockIdx.y * lanes + threadIdx.x;
  for (int tap = threadIdx.y; tap < taps && channel < p.channels; tap += warps) {
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < warps; ++warp) total += tile[(tap * warps + warp) * line + threadIdx.x];
    parts[(int64_t{blockIdx.x} * p.taps + first + tap) * p.channels + channel] = total;
  }
}

Problem problem_of(const Call& call) {
  const Correlation<int> shape = correlation_of<int>(call);
  const int in_one = ceil_div(shape.columns.out, stretch);
  return {shape.groups,
          shape.columns.taps,
          shape.columns.dilation,
          shape.columns.pad,
          shape.slices / shape.groups * in_one,
          cuda::Divider(in_one)};
}

cuda::LaunchShape shape_of(const Call& call, const Problem& p) {
  constexpr size_t line_bytes = line * sizeof(float);
  const int64_t slabs = ceil_div(p.channels, lanes), pieces = ceil_div(p.taps, piece);
  const dim3 threads(lanes, warps);
  if (pass_of(call) != ConvPass::weight_grad)
    return {dim3(p.stretches, slabs), threads, (p.span(p.taps) + p.taps) * line_bytes};
  const int64_t blocks = even_piece(int64_t{p.stretches}, 3 * cuda::multiprocessors(call) / (slabs * pieces));
  return {dim3(blocks, slabs, pieces), threads, (p.span(std::min(p.taps, piece)) + stretch) * line_bytes};
}

bool accepts(const Call& call) {
  constexpr int64_t max_offset = 1 << 30, max_reach = 1 << 11, max_channels = 1 << 20;
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call);
  const auto is_small = [&](const Tensor& tensor) {
    return tensor.numel() > 0 && std::max(tensor.numel(), greatest_offset(tensor)) < max_offset;
  };
  const bool is_in_class = g.groups == g.in_channels && g.groups == g.out_channels && g.in_height == 1 &&
                           g.out_height == 1 && g.filter_height == 1 && g.pad_top == 0 && g.stride_width == 1;
  return is_in_class && x.dtype() != DType::f64 && is_small(x) && is_small(weight) && is_small(y) &&
         g.groups < max_channels && g.filter_width * g.dilation_width < max_reach &&
         (!call.has_input(2) || call.input(2).is_contiguous()) &&
         shape_of(call, problem_of(call)).shared_bytes <= gpu::properties(call.device()).max_shared_bytes;
}

template <class T>
Lines<T> lines_of(const Tensor& images) {
  const auto step = [&](int dim) { return images.size(dim) > 1 ? narrow(images.stride(dim)) : 0; };
  return {static_cast<T*>(images.raw_data()), step(0), step(1), step(3), narrow(images.size(3))};
}

/// The weight as one sequence, which the input's gradient takes from its end.
template <class T>
Lines<const T> filters_of(const Call& call) {
  const Lines<const T> weight = lines_of<const T>(call.input(1));
  const int last = pass_of(call) == ConvPass::input_grad ? (weight.length - 1) * weight.place_step : 0;
  return {weight.data + last, 0, weight.sequence_step, last != 0 ? -weight.place_step : weight.place_step,
          weight.length};
}

size_t scratch(const Call& call) {
  if (pass_of(call) != ConvPass::weight_grad) return 0;
  return shape_of(call, problem_of(call)).blocks.x * call.output().numel() * sizeof(float);
}

void launch(const Call& call) {
  const Problem p = problem_of(call);
  const cuda::LaunchShape shape = shape_of(call, p);
  with_f32_sums(call.output().dtype(), [&]<class T>() {
    const Lines<const T> in = lines_of<const T>(call.input(0));
    if (pass_of(call) == ConvPass::weight_grad) {
      cuda::launch_early(call, p.dilation == 1 ? weight_grad_kernel<T, 4> : weight_grad_kernel<T, 1>, shape, in,
                         lines_of<const T>(call.input(1)), call.scratch<float>(), p);
      add_parts(call, narrow(shape.blocks.x), PartOrder::by_tap);
    } else {
      cuda::launch_early(call, p.dilation == 1 ? correlate_kernel<T, 4> : correlate_kernel<T, 1>, shape, in,
                         filters_of<T>(call), call.in<T>(2), lines_of<T>(call.output()), p);
    }
  });
}

}  // namespace
}  // namespace sequences

Kernel depthwise_lines_conv() {
  return {.name = "depthwise_lines",
          .device = DeviceType::cuda,
          .strided = true,
          .accepts = sequences::accepts,
          .scratch = sequences::scratch,
          .run = sequences::launch,
          .may_overlap = true};
}

}  // namespace kiln::detail::conv
