#include "conv2d/common/images.h"
#include "conv2d/kernels.h"
#include "conv2d/mma/strips.h"
#include "view/greatest_offset.h"

namespace kiln::detail::conv {
namespace mma {
namespace {

constexpr int64_t max_offset = 1 << 30;  // the kernels compute offsets in 32 bits

bool has_supported_geometry(const TallImage& c) {
  const auto is_supported = [](const Axis<int64_t>& axis) {
    return std::max({axis.stride, axis.spread, axis.dilation}) == 1 && axis.taps <= filter_side &&
           period(axis) <= 1 << 15;
  };
  return c.groups == 1 && is_supported(c.rows) && is_supported(c.columns) && c.in_channels % 4 == 0 &&
         c.out_channels % 4 == 0 && c.in_channels <= max_inputs && c.out_channels <= 1 << 15 &&
         c.slices * c.column_period() < max_offset && c.tall_rows() < max_offset;
}

bool has_wide_pixels(const Tensor& images) { return has_packed_pixels(images, sizeof(Four), max_offset); }

/// It shows what the kernels were compiled for: code for a GPU before 8.0 has no TF32.
__global__ void do_nothing() {}

bool accepts(const Call& call) {
  const auto [x, weight, y] = operands_of(call);
  if (call.has_input(2) && !call.input(2).is_contiguous()) return false;
  return x.dtype() == DType::f32 && has_wide_pixels(x) && has_wide_pixels(y) && weight.numel() > 0 &&
         greatest_offset(weight) < max_offset && has_supported_geometry(TallImage(call)) &&
         compiled_for(do_nothing, call.device()) >= 80;
}

size_t scratch(const Call& call) { return pass_of(call) == ConvPass::weight_grad ? weight_grad_scratch(call) : 0; }
void run(const Call& call) { (pass_of(call) == ConvPass::weight_grad ? weight_grad : correlate)(call); }

}  // namespace
}  // namespace mma

std::optional<EpiloguePlan> plan_mma_epilogue(const Call& call) {
  if (pass_of(call) == ConvPass::weight_grad) return {};
  return mma::plan_correlation(call);
}

Kernel mma_conv() {
  return {.name = "mma",
          .device = DeviceType::cuda,
          .strided = true,
          .accepts = mma::accepts,
          .scratch = mma::scratch,
          .run = mma::run,
          .may_overlap = true};
}

}  // namespace kiln::detail::conv
