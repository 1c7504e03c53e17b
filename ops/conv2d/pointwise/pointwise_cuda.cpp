// A 1 by 1 filter on channels-last images is one matrix product on the tensors as they lie, with a row for each pixel:
//
//   y = x weight' + bias        dx = dy weight        dweight = dy' x
//
// So is any filter whose patches follow one another in memory, such as one that covers its whole image.
#include "conv2d/common/images.h"
#include "conv2d/kernels.h"
#include "matmul/cublas.h"

namespace kiln::detail::conv {
namespace pointwise {
namespace {

/// In bytes: what a `MatrixLayout` has unless it says otherwise.
constexpr int alignment = MatrixLayout().alignment;

bool is_matrix(const Tensor& tensor) { return has_packed_pixels(tensor, alignment, INT32_MAX); }

/// Whether the windows along one side hold each pixel once.
bool cuts_up(int64_t in, int64_t out, int64_t taps, int64_t stride, int64_t dilation, int64_t pad) {
  return pad == 0 && in == out * taps && (out == 1 || stride == taps) && (taps == 1 || dilation == 1);
}

bool accepts(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call);
  if (call.has_input(2) && !(call.input(2).is_contiguous() && is_aligned(call.input(2), alignment))) return false;
  if (g.groups > 1 || !is_matrix(y) || (g.filter_height > 1 && g.out_width > 1) ||
      !cuts_up(g.in_height, g.out_height, g.filter_height, g.stride_height, g.dilation_height, g.pad_top) ||
      !cuts_up(g.in_width, g.out_width, g.filter_width, g.stride_width, g.dilation_width, g.pad_left))
    return false;
  const auto is_whole = [](const Tensor& tensor) {
    return tensor.is_contiguous() && tensor.numel() > 0 && tensor.numel() <= INT32_MAX && is_aligned(tensor, alignment);
  };
  return (is_matrix(x) && is_matrix(weight)) || (g.out_pixels() == 1 && is_whole(x) && is_whole(weight));
}

Gemm gemm_of(const Call& call) {
  const ConvPass pass = pass_of(call);
  const ConvGeometry g = geometry_of(call);
  const DType dtype = call.output().dtype();
  const int64_t pixels = g.batch * g.out_pixels(), in = g.patch_size(), out = g.out_channels;
  const MatrixLayout x{.leading = in};
  const MatrixLayout weight{.leading = in, .transposed = pass == ConvPass::forward};
  const MatrixLayout y{.leading = out, .transposed = pass == ConvPass::weight_grad};
  if (pass == ConvPass::forward) return {dtype, 1, pixels, out, in, x, weight, y, call.has_input(2) ? alignment : 0};
  if (pass == ConvPass::input_grad) return {dtype, 1, pixels, in, out, y, weight, x};
  return {dtype, 1, out, in, pixels, y, x, weight};
}

size_t scratch(const Call& call) { return cublas_workspace(call, gemm_of(call), GemmResult::overwrite); }

void run(const Call& call) {
  const bool swaps = pass_of(call) == ConvPass::weight_grad;
  const GemmOperands operands{call.input(swaps ? 1 : 0).raw_data(), call.input(swaps ? 0 : 1).raw_data(),
                              call.output().raw_data(), call.has_input(2) ? call.input(2).raw_data() : nullptr};
  cublas_multiply(call, gemm_of(call), GemmResult::overwrite, operands, 0);
}

}  // namespace
}  // namespace pointwise

Kernel pointwise_conv() {
  return {.name = "pointwise",
          .device = DeviceType::cuda,
          .strided = true,
          .accepts = pointwise::accepts,
          .scratch = pointwise::scratch,
          .run = pointwise::run,
          .may_overlap = true};
}

}  // namespace kiln::detail::conv
