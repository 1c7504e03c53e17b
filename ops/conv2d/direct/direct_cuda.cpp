#include "conv2d/common/add_parts.h"
#include "conv2d/direct/direct.h"
#include "conv2d/kernels.h"
#include "kiln/kernel/dtypes.h"

namespace kiln::detail::conv {
namespace direct {
namespace {

bool has_small_extents(const ConvGeometry& g) {
  const int64_t channels = std::max(g.in_per_group(), g.out_per_group());
  const int64_t rows = std::max(g.in_height, g.out_height * g.stride_height);
  const int64_t columns = std::max(g.in_width, g.out_width * g.stride_width);
  const int64_t slice = channels * (rows + max_filter_rows) * columns;
  // No image is cut into tiles of fewer than 8 rows or 16 columns, but for one at each edge.
  const int64_t most_tiles = (rows / 8 + 2) * (columns / 16 + 1);
  return slice < max_extent && g.out_channels * g.patch_size() < max_extent &&
         g.batch * g.groups * channels * most_tiles < max_extent;
}

bool is_tiled(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const bool has_work = call.input(0).numel() > 0 && call.input(1).numel() > 0;
  return has_work && call.input(0).dtype() != DType::f64 && has_tiled_filter(g) && has_small_extents(g);
}

int weight_grad_parts(const Call& call) {
  return is_tiled(call) ? tiled_weight_grad_parts(call) : plain_weight_grad_parts(call);
}

size_t scratch(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const int64_t weights = g.out_channels * g.patch_size();
  if (pass_of(call) != ConvPass::weight_grad || weights == 0) return 0;
  return static_cast<size_t>(weights * weight_grad_parts(call)) * size_of(compute_dtype(call.input(0).dtype()));
}

void run(const Call& call) {
  if (pass_of(call) != ConvPass::weight_grad)
    return (!is_tiled(call) ? correlate_plain : can_stream(call) ? correlate_streamed : correlate_tiled)(call);
  (is_tiled(call) ? weight_grad_tiled : weight_grad_plain)(call);
  add_parts(call, weight_grad_parts(call), PartOrder::as_output);
}

}  // namespace
}  // namespace direct

Kernel direct_conv() {
  return {.name = "direct",
          .device = DeviceType::cuda,
          .accepts = [](const Call& call) { return operands_of(call).weight.numel() <= INT32_MAX; },
          .scratch = direct::scratch,
          .run = direct::run,
          .may_overlap = true};
}

}  // namespace kiln::detail::conv
