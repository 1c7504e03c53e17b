#include <algorithm>

#include "conv2d/common/add_parts.h"
#include "conv2d/cudnn/plan.h"
#include "conv2d/direct/direct.h"
#include "conv2d/geometry.h"
#include "conv2d/common/images.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/op.h"

namespace kiln::detail::direct {
namespace {

bool has_tiled_filter(const ConvGeometry& g) {
  return g.filter_height <= max_filter_rows && g.filter_width <= max_filter_columns &&
         std::max(g.stride_height, g.stride_width) <= max_stride && g.dilation_height == 1 && g.dilation_width == 1;
}

/// The crossover with the matrix units, as measured by the benchmark's convolutions. Few channels cannot keep those
/// busy, and they have no use for a depthwise filter, which even the plain kernels run faster.
bool suits(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const int64_t channel_pairs = g.in_per_group() * g.out_per_group();
  // Such an image would be copied to and fro, while cuDNN is at its best.
  if (has_cudnn && lies_channels_last(call.input(0)))
    return g.groups == 1 && channel_pairs <= 16 && has_tiled_filter(g);
  if (g.groups > 1 && g.in_per_group() == 1) return true;
  const int64_t most_pairs = size_of(call.input(0).dtype()) == 2 ? 256 : 512;
  return has_tiled_filter(g) && (g.in_per_group() <= 4 || channel_pairs <= most_pairs);
}

/// A weight gradient's product is the filters by the patch, so a large filter fills the matrix units too.
bool suits_weight_grad(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  return suits(call) && !(has_cudnn && g.patch_size() >= 128 && g.out_per_group() >= 64);
}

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

template <Direction direction>
void correlate(const Call& call) {
  if (!is_tiled(call)) return correlate_plain(call, direction);
  (can_stream(call, direction) ? correlate_streamed : correlate_tiled)(call, direction);
}

int weight_grad_parts(const Call& call) {
  return is_tiled(call) ? tiled_weight_grad_parts(call) : plain_weight_grad_parts(call);
}

size_t weight_grad_scratch(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const int64_t weights = g.out_channels * g.patch_size();
  if (weights == 0) return 0;
  return static_cast<size_t>(weights * weight_grad_parts(call)) * size_of(compute_dtype(call.input(0).dtype()));
}

void weight_grad(const Call& call) {
  (is_tiled(call) ? weight_grad_tiled : weight_grad_plain)(call);
  add_parts(call, weight_grad_parts(call), PartOrder::as_output);
}

Kernel direct_kernel(void (*run)(const Call&), bool (*is_best)(const Call&) = suits,
                     std::function<size_t(const Call&)> scratch = {}) {
  return {.name = "direct",
          .device = DeviceType::cuda,
          .priority = 20,
          .suits = is_best,
          .scratch = std::move(scratch),
          .run = run,
          .may_overlap = true};
}

const Kernel& direct_forward = add_kernel("conv2d", direct_kernel(correlate<Direction::forward>));
const Kernel& direct_input_grad = add_kernel("conv2d_input_grad", direct_kernel(correlate<Direction::input_grad>));
const Kernel& direct_weight_grad =
    add_kernel("conv2d_weight_grad", direct_kernel(weight_grad, suits_weight_grad, weight_grad_scratch));

}  // namespace
}  // namespace kiln::detail::direct
