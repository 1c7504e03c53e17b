// Which convolutions the kernels of few_channels.cuh take, and how they are launched.
#include "conv2d/few_channels/few_channels.cu"

#include "conv2d/common/add_parts.h"
#include "conv2d/geometry.h"
#include "conv2d/pass.h"
#include "kiln/detail/first_layer.h"

namespace kiln::detail::few_channels {
namespace {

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

bool is_packed(const Tensor& images) { return is_channels_last(images) && is_aligned(images, 16); }

/// Input 2 is the bias in the forward pass, and the relu's output in the gradient.
template <ConvPass pass>
bool accepts(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call, pass);
  const int64_t margin = 2 * std::max({g.pad_top, g.pad_left, (g.filter_height - 1) * g.dilation_height,
                                       (g.filter_width - 1) * g.dilation_width});
  const bool is_in_class = g.groups == 1 && g.in_channels <= 4 && g.patch_size() <= max_taps &&
                           g.out_channels <= max_channels && x.dtype() != DType::f64 &&
                           g.out_channels * size_of(x.dtype()) % 16 == 0 && x.numel() > 0 && y.numel() > 0;
  const bool is_small = margin < max_extent && std::max(g.in_height, g.in_width) < max_extent &&
                        g.batch * g.out_pixels() < max_extent && reach_of(x, margin) < max_extent &&
                        reach_of(weight, 0) < max_extent;
  if (!is_in_class || !is_small || !is_packed(y)) return false;
  if (call.outputs().size() > 1 && !call.output(1).is_contiguous()) return false;
  return !call.has_input(2) || (pass == ConvPass::forward ? call.input(2).is_contiguous() : is_packed(call.input(2)));
}

/// With fewer channels, gathering the patches takes longer than the arithmetic, and most threads have none.
bool suits(const Call& call) { return geometry_of(call).out_channels >= 16; }

/// `pack` is how many channels a thread takes.
Problem problem_of(const Call& call, ConvPass pass, int pack) {
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call, pass);
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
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
            .by_width = cuda::Divider(g.out_width),
            .by_height = cuda::Divider(g.out_height),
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

template <class Body>
void with_element(DType dtype, const Body& body) {
  with_floating(dtype, [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) body.template operator()<T>();
  });
}

/// As few blocks as take the fewest turns, when `resident` of them run on each multiprocessor.
unsigned blocks_of(const Call& call, int resident) {
  const ConvGeometry g = geometry_of(call);
  const int64_t tiles = ceil_div(g.batch * g.out_pixels(), tile);
  return static_cast<unsigned>(ceil_div(tiles, ceil_div(tiles, resident * cuda::multiprocessors(call))));
}

template <bool applies_relu>
void forward(const Call& call) {
  with_element(call.input(0).dtype(), [&]<class T>() {
    const Problem p = problem_of(call, ConvPass::forward, cuda::pack_size<T>);
    const size_t shared_bytes = (p.taps * tile + (p.taps + 1) * p.channels) * sizeof(float);
    cuda::launch_early(call, forward_kernel<T>, {blocks_of(call, sizeof(T) == 2 ? 4 : 6), threads, shared_bytes},
                       call.in<T>(0), call.in<T>(1), call.in<T>(2), call.out<T>(), applies_relu, p);
  });
}

/// The rows of sums that a thread keeps. The sizes fit 3 by 3 filters on one, three and four channels.
int rows_for(const Call& call) {
  const int64_t taps = geometry_of(call).patch_size();
  return taps < 10 ? 10 : taps < 28 ? 28 : max_taps + 1;
}

unsigned parts_of(const Call& call) { return blocks_of(call, resident_blocks(rows_for(call))); }

size_t weight_grad_scratch(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  return parts_of(call) * (g.patch_size() + 1) * g.out_channels * sizeof(float);
}

void weight_grad(const Call& call) {
  const Problem p = problem_of(call, ConvPass::weight_grad, 4);
  const unsigned parts = parts_of(call);
  const int rows = rows_for(call);
  with_element(call.input(0).dtype(), [&]<class T>() {
    const auto kernel = rows == 10   ? weight_grad_kernel<T, 10>
                        : rows == 28 ? weight_grad_kernel<T, 28>
                                     : weight_grad_kernel<T, max_taps + 1>;
    cuda::launch_early(call, kernel, {parts, threads, weight_grad_shared_bytes(rows)}, call.in<T>(0), call.in<T>(1),
                       call.in<T>(2), call.scratch<float>(), p);
  });
  add_parts(call, static_cast<int>(parts), PartOrder::by_tap_then_bias);
}

template <ConvPass pass>
Kernel kernel_of(void (*run)(const Call&), std::function<size_t(const Call&)> scratch = {}) {
  return {.name = few_channels_kernel,
          .device = DeviceType::cuda,
          .priority = 30,
          .strided = true,
          .accepts = accepts<pass>,
          .suits = suits,
          .scratch = std::move(scratch),
          .run = run,
          .may_overlap = true};
}

const Kernel& plain_forward = add_kernel("conv2d", kernel_of<ConvPass::forward>(forward<false>));
const Kernel& relu_forward = add_kernel("conv2d_relu", kernel_of<ConvPass::forward>(forward<true>));
const Kernel& weight_only =
    add_kernel("conv2d_weight_grad", kernel_of<ConvPass::weight_grad>(weight_grad, weight_grad_scratch));
const Kernel& weight_and_bias =
    add_kernel("conv2d_parameter_grads", kernel_of<ConvPass::weight_grad>(weight_grad, weight_grad_scratch));

}  // namespace
}  // namespace kiln::detail::few_channels
