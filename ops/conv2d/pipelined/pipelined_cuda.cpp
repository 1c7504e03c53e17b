// The host's side of convolve.cuh.
#include <algorithm>

#include "conv2d/common/images.h"
#include "conv2d/kernels.h"
#include "conv2d/pipelined/arguments.h"
#include "kiln/detail/gpu.h"
#include "matmul/gpu/pipelined.h"

namespace kiln::detail::conv {
namespace pipelined {
namespace {

constexpr int box = product::Pipeline::depth;
constexpr int64_t most_elements = 1 << 30;  // so that an int holds each place

/// An input's gradient is a convolution of dy, with the taps reversed and the padding that is then left.
Side side_of(ConvPass pass, int64_t in, int64_t out, int64_t filter, int64_t stride, int64_t dilation, int64_t pad) {
  const auto narrow = [](int64_t value) { return static_cast<int>(std::clamp(value, -most_elements, most_elements)); };
  const int64_t span = (filter - 1) * dilation;
  if (pass != ConvPass::input_grad)
    return {{narrow(in), narrow(-pad), narrow(out), narrow(stride)}, 0, narrow(dilation)};
  return {{narrow(out), narrow(pad - span), narrow(in), 1}, narrow(span), narrow(-dilation)};
}

Arguments patches_of(const Call& call) {
  const ConvPass pass = pass_of(call);
  const ConvGeometry g = geometry_of(call);
  return {{},
          side_of(pass, g.in_height, g.out_height, g.filter_height, g.stride_height, g.dilation_height, g.pad_top),
          side_of(pass, g.in_width, g.out_width, g.filter_width, g.stride_width, g.dilation_width, g.pad_left),
          static_cast<int>(g.filter_width),
          static_cast<int>(g.filter_taps()),
          static_cast<int>(pass == ConvPass::input_grad ? g.out_channels : g.in_channels)};
}

/// The limits are the copy engine's.
bool can_gather(const Side& side, int64_t filter) {
  const auto is_near = [](int offset) { return offset >= -128 && offset <= 127; };
  return side.walk.step <= 8 && is_near(side.walk.first) && is_near(side.walk.overhang()) &&
         (filter - 1) * std::abs(side.tap_step) <= 255;
}

bool can_pipeline(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const auto [x, weight, y] = operands_of(call);
  const auto is_packed = [](const Tensor& tensor) { return has_packed_pixels(tensor, 16, most_elements); };
  if (gpu::properties(call.device()).compute_capability != 90 || size_of(x.dtype()) != 2 || g.groups != 1) return false;
  if (!is_packed(x) || !is_packed(weight) || !is_packed(y) || g.out_channels % 8 != 0) return false;
  if (g.in_channels % (pass_of(call) == ConvPass::weight_grad ? box : 8) != 0) return false;
  if (pass_of(call) == ConvPass::input_grad && (g.stride_height > 1 || g.stride_width > 1)) return false;
  if (call.has_input(2) && !(call.input(2).is_contiguous() && is_aligned(call.input(2), 4))) return false;
  const Arguments patches = patches_of(call);
  return can_gather(patches.down, g.filter_height) && can_gather(patches.across, g.filter_width);
}

Gemm gemm_of(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const DType dtype = call.output().dtype();
  const int64_t in = g.in_channels, out = g.out_channels, windows = g.batch * g.out_pixels();
  const auto terms = [&](int64_t channels) { return g.filter_taps() * ceil_div(channels, int64_t{box}) * box; };
  if (pass_of(call) == ConvPass::forward)
    return {dtype, 1, windows, out, terms(in), {in}, {.leading = in, .transposed = true}, {out}};
  if (pass_of(call) == ConvPass::input_grad)
    return {dtype, 1, g.batch * g.in_pixels(), in, terms(out), {out}, {in}, {in}};
  return {dtype, 1, out, terms(in), windows, {.leading = out, .transposed = true}, {in}, {terms(in)}};
}

void launch(const Call& call, const product::Pipeline& block, const product::PipelinedArguments& product,
            const BlockGrid& grid, const Epilogue& epilogue) {
  const ConvGeometry g = geometry_of(call);
  Arguments given = patches_of(call);
  given.product = product;
  const auto images = [&](int box_rows) {
    return pixel_map(call.input(0).raw_data(), g.batch, given.channels, given.down.walk, given.across.walk, box_rows);
  };
  const void* const other = call.input(1).raw_data();
  if (pass_of(call) == ConvPass::weight_grad) {
    given.product.a = tensor_map(other, g.batch * g.out_pixels(), g.out_channels, g.out_channels, box);
    given.product.b = images(box);
  } else {
    const int64_t sizes[] = {1, given.taps, g.out_channels, g.in_channels},
                  strides[] = {0, g.in_channels, g.patch_size()};
    given.product.a = images(block.rows());
    given.product.b = heads_map(other, sizes, strides, block.b_along_lines ? box : block.columns);
  }
  epilogue.launch(0, grid, &given);
}

}  // namespace
}  // namespace pipelined

std::optional<EpiloguePlan> plan_pipelined_epilogue(const Call& call, const Savings& savings) {
  if (!pipelined::can_pipeline(call)) return {};
  const Gemm gemm = pipelined::gemm_of(call);
  const bool takes_moments = pass_of(call) == ConvPass::forward && call.outputs().size() > 1;
  const auto bytes = static_cast<double>(call.input(0).nbytes() + call.input(1).nbytes() + call.output().nbytes());
  const auto sharing = product::best_sharing(gemm, {1, savings.launches > 0, takes_moments, bytes}, call.device());
  if (!sharing) return {};
  const auto launch = [block = sharing->block](const Call& launched, const auto&... rest) {
    pipelined::launch(launched, block, rest...);
  };
  return sharing->plan(
      call, gemm, {"conv2d/pipelined/convolve.cuh", "conv::pipelined::convolve", "conv::pipelined::Arguments", launch});
}

}  // namespace kiln::detail::conv
