// Which convolutions the kernels of depthwise.cuh take, and how they are launched.
#include "conv2d/cudnn/plan.h"
#include "conv2d/depthwise/depthwise.cu"

#include "conv2d/common/add_parts.h"
#include "conv2d/geometry.h"
#include "conv2d/pass.h"
#include "kiln/kernel/dtypes.h"
#include "view/greatest_offset.h"

namespace kiln::detail::depthwise {
namespace {

constexpr int64_t slab_bytes = 128;
/// The filters of the widest slab then fill 48 KB of shared memory.
constexpr int64_t max_taps = 192;
/// Offsets and places are sums of a few values below these, in 32 bits.
constexpr int64_t max_elements = 1 << 30, max_step = 1 << 12, max_side = 1 << 18, max_channels = 1 << 20;

bool is_packed(const Tensor& images) {
  return images.numel() > 0 && images.numel() < max_elements && is_channels_last(images) &&
         is_aligned(images, pack * size_of(images.dtype()));
}

bool accepts(const Call& call, ConvPass pass) {
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call, pass);
  const bool is_in_class = g.groups == g.in_channels && g.groups == g.out_channels && g.groups % pack == 0 &&
                           g.filter_taps() <= max_taps && x.dtype() != DType::f64;
  const bool is_small =
      g.groups < max_channels && std::max({g.in_height, g.in_width, g.out_height, g.out_width}) < max_side &&
      std::max({g.stride_height, g.stride_width, g.dilation_height, g.dilation_width, g.pad_top, g.pad_left}) <
          max_step;
  return is_in_class && is_small && is_packed(x) && is_packed(y) && greatest_offset(weight) < max_elements &&
         (!call.has_input(2) || call.input(2).is_contiguous());
}

int narrow(int64_t value) { return static_cast<int>(value); }

Axis axis_of(ConvPass pass, int64_t in, int64_t out, int64_t taps, int64_t stride, int64_t dilation, int64_t pad) {
  if (pass != ConvPass::input_grad)
    return {narrow(in), narrow(out), narrow(taps), narrow(stride), narrow(dilation), narrow(pad), cuda::Divider(1)};
  const int64_t reach = (taps - 1) * dilation;
  return {narrow(out), narrow(in), narrow(taps), 1, narrow(dilation), narrow(reach - pad), cuda::Divider(stride)};
}

template <class W>
Problem problem_of(const Call& call, ConvPass pass) {
  const ConvGeometry g = geometry_of(call);
  const Tensor& weight = operands_of(call, pass).weight;
  const Axis rows =
      axis_of(pass, g.in_height, g.out_height, g.filter_height, g.stride_height, g.dilation_height, g.pad_top);
  const Axis columns =
      axis_of(pass, g.in_width, g.out_width, g.filter_width, g.stride_width, g.dilation_width, g.pad_left);
  const int first_column = (columns.pad % W::spread - W::spread) % W::spread;
  const int64_t runs_in_row = ceil_div(int64_t{columns.out - first_column}, int64_t{W::run});
  const bool is_reversed = pass == ConvPass::input_grad;
  const int64_t last_tap = (rows.taps - 1) * weight.stride(2) + (columns.taps - 1) * weight.stride(3);
  return {.rows = rows,
          .columns = columns,
          .channels = narrow(g.groups),
          .runs = narrow(g.batch * rows.out * runs_in_row),
          .first_column = first_column,
          .first_tap = is_reversed ? narrow(last_tap) : 0,
          .channel_step = narrow(weight.stride(0)),
          .row_step = narrow(is_reversed ? -weight.stride(2) : weight.stride(2)),
          .column_step = narrow(is_reversed ? -weight.stride(3) : weight.stride(3)),
          .by_rows = cuda::Divider(rows.out),
          .by_runs_in_row = cuda::Divider(runs_in_row)};
}

/// Slabs of equal width, and for each as few blocks as take the fewest turns.
cuda::LaunchShape shape_of(const Call& call, const Problem& p, int resident, int64_t pieces) {
  const int64_t packs = p.channels / pack;
  const int64_t slabs = ceil_div(p.channels * static_cast<int64_t>(size_of(call.output().dtype())), slab_bytes);
  const int64_t lanes = ceil_div(packs, slabs), groups = most_threads / lanes;
  const int64_t tiles = ceil_div(int64_t{p.runs}, groups);
  const int64_t room = std::max<int64_t>(resident * cuda::multiprocessors(call) / (slabs * pieces), 1);
  return {dim3(slabs, ceil_div(tiles, ceil_div(tiles, room)), pieces), dim3(lanes, groups)};
}

/// Calls `body<T, W>()` with the element type and the best window.
template <ConvPass pass, class Body>
void with_kernel(const Call& call, const Body& body) {
  using Strided = std::conditional_t<pass == ConvPass::input_grad, Window<3, 3, 1, 2>, Window<3, 3, 2>>;
  const ConvGeometry g = geometry_of(call);
  const auto is = [&](int width, int stride) {
    return g.filter_width == width && g.stride_width == stride && g.dilation_width == 1;
  };
  with_floating(call.output().dtype(), [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) {
      if (is(3, 1)) return body.template operator()<T, Window<3, 3>>();
      if (is(3, 2)) return body.template operator()<T, Strided>();
      if (is(5, 1)) return body.template operator()<T, Window<1, 5>>();
      if (is(7, 1)) return body.template operator()<T, Window<1, 7>>();
      body.template operator()<T, Window<3, 1>>();
    }
  });
}

template <ConvPass pass>
void correlate(const Call& call) {
  with_kernel<pass>(call, [&]<class T, class W>() {
    const Problem p = problem_of<W>(call, pass);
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

size_t weight_grad_scratch(const Call& call) {
  size_t parts = 0;
  with_kernel<ConvPass::weight_grad>(call, [&]<class T, class W>() {
    parts = weight_grad_shape<W>(call, problem_of<W>(call, ConvPass::weight_grad)).blocks.y;
  });
  return parts * call.output().numel() * sizeof(float);
}

void weight_grad(const Call& call) {
  with_kernel<ConvPass::weight_grad>(call, [&]<class T, class W>() {
    const Problem p = problem_of<W>(call, ConvPass::weight_grad);
    const cuda::LaunchShape shape = weight_grad_shape<W>(call, p);
    cuda::launch_early(call, weight_grad_kernel<T, W>, shape, call.in<T>(0), call.in<T>(1), call.scratch<float>(), p);
    add_parts(call, narrow(shape.blocks.y), PartOrder::by_tap);
  });
}

/// On 16-bit images it is bound by its instructions, and cuDNN's 3x3 kernels are up to twice as fast. That is worth the
/// seconds that cuDNN takes to plan only where the images are large.
bool suits(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  return !has_cudnn || size_of(call.input(0).dtype()) > 2 || g.filter_height * g.filter_width > 9 ||
         g.batch * g.in_channels * g.in_height * g.in_width < int64_t{1} << 22;
}

Kernel kernel_for(ConvPass pass) {
  Kernel kernel{.name = "depthwise",
                .device = DeviceType::cuda,
                .priority = 25,
                .strided = true,
                .accepts = [pass](const Call& call) { return accepts(call, pass); },
                .suits = suits,
                .run = pass == ConvPass::forward ? correlate<ConvPass::forward> : correlate<ConvPass::input_grad>,
                .may_overlap = true};
  if (pass == ConvPass::weight_grad) {
    kernel.scratch = weight_grad_scratch;
    kernel.run = weight_grad;
  }
  return kernel;
}

[[maybe_unused]] const bool registered = add_conv_kernels(kernel_for);

}  // namespace
}  // namespace kiln::detail::depthwise
