#include "conv2d/mma/mma.cuh"

#include "view/greatest_offset.h"

namespace kiln::detail::conv_mma {
namespace {

bool has_supported_geometry(const ConvGeometry& g, ConvPass pass) {
  const Correlation forward = Correlation::of(g), c = pass == ConvPass::input_grad ? forward.reversed() : forward;
  const auto is_supported = [](const Extent& e) { return e.filter <= filter_side && e.period() <= 1 << 15; };
  return g.groups == 1 && std::max({g.stride_height, g.stride_width, g.dilation_height, g.dilation_width}) == 1 &&
         is_supported(c.rows) && is_supported(c.columns) && c.inputs % 4 == 0 && c.outputs % 4 == 0 &&
         c.inputs <= max_inputs && c.outputs <= 1 << 15 && c.batch * c.column_period() < 1 << 30 &&
         c.tall_rows() < 1 << 30;
}

/// Whether it has elements, all within reach of 32-bit offsets.
bool is_indexable(const Tensor& tensor) { return tensor.numel() > 0 && greatest_offset(tensor) < 1 << 30; }

bool has_wide_pixels(const Tensor& images) {
  return is_indexable(images) && is_channels_last(images) && is_aligned(images, sizeof(Four));
}

/// It shows what the kernels were compiled for: code for a GPU before 8.0 has no TF32.
__global__ void do_nothing() {}

bool accepts(const Call& call, ConvPass pass) {
  const auto [x, weight, y] = operands_of(call, pass);
  if (call.has_input(2) &&
      !(pass == ConvPass::forward ? call.input(2).is_contiguous() : has_wide_pixels(call.input(2))))
    return false;
  return x.dtype() == DType::f32 && has_wide_pixels(x) && has_wide_pixels(y) && is_indexable(weight) &&
         has_supported_geometry(geometry_of(call), pass) && compiled_for(do_nothing, call.device()) >= 80;
}

/// Wide layers are left to cuDNN, which has faster instructions for them, and so are those whose channels or images
/// would leave much of the warps' tiles empty.
bool suits(const Call& call, ConvPass pass) {
  constexpr int64_t channel_multiple = 16, least_side = 8;
  const int64_t most_channel_pairs = pass == ConvPass::forward ? 64 * 32 : 64 * 128;
  const ConvGeometry g = geometry_of(call);
  return allow_tf32() && g.filter_height == filter_side && g.filter_width == filter_side &&
         g.in_channels % channel_multiple == 0 && g.out_channels % channel_multiple == 0 &&
         g.in_channels * g.out_channels <= most_channel_pairs && std::min(g.out_height, g.out_width) >= least_side;
}

Kernel kernel_for(ConvPass pass) {
  Kernel kernel{.name = "mma",
                .device = DeviceType::cuda,
                .priority = 15,
                .strided = true,
                .accepts = [pass](const Call& call) { return accepts(call, pass); },
                .suits = [pass](const Call& call) { return suits(call, pass); },
                .run = [pass](const Call& call) { correlate(call, pass); },
                .may_overlap = true};
  if (pass == ConvPass::weight_grad) {
    kernel.scratch = weight_grad_scratch;
    kernel.run = weight_grad;
  }
  return kernel;
}

const bool registered = add_conv_kernels(kernel_for);
const Kernel& with_relu_grad = add_kernel("conv2d_input_relu_grad", kernel_for(ConvPass::input_grad));

}  // namespace
}  // namespace kiln::detail::conv_mma
