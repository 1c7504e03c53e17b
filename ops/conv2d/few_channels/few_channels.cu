// The first layer of a network: a few input channels, and many output channels that lie channels-last. Its time goes
// in writing y or reading dy, which here move once, in packs of neighbouring channels.
//
// A block takes tiles of consecutive output pixels, counted through the whole batch. It gathers the few values under
// each pixel into shared memory as [tap][pixel], in f32. That hides strides, padding and dilation from the arithmetic.
#include "conv2d/common/add_parts.h"
#include "conv2d/common/images.h"
#include "conv2d/common/tiles.cuh"
#include "conv2d/few_channels/forward.cuh"
#include "conv2d/kernels.h"
#include "kiln/detail/functor_source.h"
#include "kiln/detail/stores.cuh"

namespace kiln::detail::conv {
namespace few_channels {
namespace {

template <class T>
__global__ void __launch_bounds__(threads) forward_kernel(const __grid_constant__ Problem p, T* y) {
  forward<T>(p, PlainStore<T>{y, true});
}

/// Four channels of four pixels of dy. Past the end, zeros.
template <class T>
__device__ __forceinline__ cuda::Pack<cuda::Pack<T, 4>, 4> load_gradients(const Problem& p, const T* dy, int first,
                                                                          int lane) {
  const T* const from = dy + int64_t{first} * p.channels + lane * 4;
  cuda::Pack<cuda::Pack<T, 4>, 4> packs = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first + i < p.pixels) packs[i] = cuda::load<4>(from + i * p.channels);
  }
  return packs;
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
    weight_grad_kernel(const T* dy, float* parts, const __grid_constant__ Problem p) {
  extern __shared__ __align__(16) float shared[];
  const int thread = static_cast<int>(threadIdx.x), groups = threads / p.lanes;
  const int group = thread / p.lanes, lane = thread % p.lanes;
  const int start = group < groups ? group * 4 : tile;  // threads past the last whole group only gather
  for (int row = p.taps; row < Rows; ++row) shared[row * tile + thread] = 1;
  cuda::wait_for_earlier_kernels();

  cuda::Pack<float, 4> sums[Rows] = {};
  for (int index = blockIdx.x; index < p.tiles; index += gridDim.x) {
    auto next = load_gradients(p, dy, index * tile + start, lane);
    gather_patches<T>(p, index * tile, shared);
    __syncthreads();
    for (int pixel = start; pixel < tile; pixel += groups * 4) {
      cuda::Pack<float, 4> gradients[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) gradients[i] = cuda::convert_pack<float>(next[i]);
      if (pixel + groups * 4 < tile) next = load_gradients(p, dy, index * tile + pixel + groups * 4, lane);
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
  return is_in_class && is_small && has_packed_pixels(y, 16, UINT32_MAX) &&
         (!call.has_input(2) || call.input(2).is_contiguous());
}

/// `pack` is how many channels a thread takes.
Problem problem_of(const Call& call, int pack) {
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call);
  const int64_t pixels = g.batch * g.out_pixels();
  const bool is_forward = pass_of(call) == ConvPass::forward;
  Problem p{.x = x.raw_data(),
            .weight = is_forward ? weight.raw_data() : nullptr,
            .bias = call.has_input(2) ? call.input(2).raw_data() : nullptr,
            .taps = narrow(g.patch_size()),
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

/// Calls `launch(shape, problem)` for the forward pass.
template <class Launch>
void launch_forward(const Call& call, const Launch& launch) {
  const int pack = narrow(16 / size_of(call.input(0).dtype()));
  const Problem p = problem_of(call, pack);
  const size_t shared_bytes = (p.taps * tile + (p.taps + 1) * p.channels) * sizeof(float);
  launch(cuda::LaunchShape{blocks_of(call, pack == 8 ? 4 : 6), threads, shared_bytes}, p);
}

/// The rows of sums that a thread keeps. The sizes fit 3 by 3 filters on one, three and four channels.
int rows_for(const Call& call) {
  const int64_t taps = geometry_of(call).patch_size();
  return taps < 10 ? 10 : taps < 28 ? 28 : max_taps + 1;
}

int parts_of(const Call& call) { return narrow(blocks_of(call, resident_blocks(rows_for(call)))); }

size_t scratch(const Call& call) {
  return pass_of(call) == ConvPass::forward ? 0 : bytes_with_bias(call, parts_of(call));
}

void fill_parts(const Call& call) {
  const Problem p = problem_of(call, 4);
  const auto parts = narrow<unsigned>(parts_of(call));
  const int rows = rows_for(call);
  with_f32_sums(call.input(0).dtype(), [&]<class T>() {
    const auto kernel = rows == 10   ? weight_grad_kernel<T, 10>
                        : rows == 28 ? weight_grad_kernel<T, 28>
                                     : weight_grad_kernel<T, max_taps + 1>;
    cuda::launch_early(call, kernel, {parts, threads, weight_grad_shared_bytes(rows)}, call.in<T>(1),
                       call.scratch<float>(), p);
  });
}

void run(const Call& call) {
  if (pass_of(call) == ConvPass::weight_grad) {
    fill_parts(call);
    return add_parts(call, parts_of(call), PartOrder::by_tap_then_bias);
  }
  with_f32_sums(call.input(0).dtype(), [&]<class T>() {
    launch_forward(call, [&](const cuda::LaunchShape& shape, const Problem& p) {
      cuda::launch_early(call, forward_kernel<T>, shape, p, call.out<T>());
    });
  });
}

void run_with_epilogue(const Call& call, const Epilogue& epilogue) {
  launch_forward(call, [&](const cuda::LaunchShape& shape, const Problem& p) {
    epilogue.launch(0, {shape.blocks.x, 1, shape.shared_bytes}, &p);
  });
}

}  // namespace
}  // namespace few_channels

std::optional<EpiloguePlan> plan_few_channels_epilogue(const Call& call) {
  if (pass_of(call) == ConvPass::weight_grad)
    return plan_adding_parts(
        call, "few_channels", few_channels::parts_of(call),
        [](const Call& launched, const Epilogue& /*epilogue*/) { few_channels::fill_parts(launched); });
  const DType dtype = call.output().dtype();
  return EpiloguePlan{.name = "few_channels",
                      .run = few_channels::run_with_epilogue,
                      .header = "conv2d/few_channels/forward.cuh",
                      .bodies = {{concat("conv::few_channels::forward<", type_in_source(dtype), '>'),
                                  "conv::few_channels::Problem", few_channels::threads, 4}},
                      .width = narrow(16 / size_of(dtype))};
}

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
