// Which kernel runs a convolution. Dispatch tries them from the highest priority down, and takes the first that both
// accepts the call (it can run it, which its own folder decides) and suits it (it should, which is decided here).
//
// A case in backquotes is a row under "Other convolutions" in docs/performance.md. Those rows give the times on one
// side of a bound; they do not show that the bound is the best one.
#include <algorithm>
#include <vector>

#include "conv2d/common/images.h"
#include "conv2d/direct/direct.h"
#include "conv2d/kernels.h"

namespace kiln::detail::conv {
namespace {

#ifdef KILN_WITH_CUDA
#ifdef KILN_WITH_CUDNN
constexpr bool has_cudnn = true;
#else
constexpr bool has_cudnn = false;
#endif

/// The work for each tap and pixel. The matrix units multiply tiles of channels by channels, and few leave them empty.
int64_t channel_pairs(const ConvGeometry& g) { return g.in_per_group() * g.out_per_group(); }
bool is_16_bit(const Call& call) { return size_of(call.input(0).dtype()) == 2; }

/// With fewer outputs, gathering the patches takes longer than the arithmetic, and most threads have none to do.
bool few_channels_suits(const Call& call) { return geometry_of(call).out_channels >= 16; }

/// On 16-bit images it is bound by its instructions, and cuDNN's 3x3 kernels are up to twice as fast. That is worth the
/// seconds that cuDNN takes to plan only where the images are large.
bool depthwise_suits(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  return !has_cudnn || !is_16_bit(call) || g.filter_taps() > 9 || g.batch * g.in_channels * g.in_pixels() < 1 << 22;
}

bool pointwise_suits(const Call& call) { return channel_pairs(geometry_of(call)) > 16; }

bool direct_suits(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  // A weight gradient multiplies filters by patches, so a large patch fills the matrix units too: `3->64 7x7`.
  if (has_cudnn && pass_of(call) == ConvPass::weight_grad && g.patch_size() >= 128 && g.out_per_group() >= 64)
    return false;
  // Channels-last images must be copied to and fro, while cuDNN is at its best. `3->3 3x3` still wins threefold.
  if (has_cudnn && lies_channels_last(call.input(0)))
    return g.groups == 1 && channel_pairs(g) <= 16 && direct::has_tiled_filter(g);
  // The matrix units have no use for a depthwise filter: `96->96 3x3 depthwise`.
  if (g.groups > 1 && g.in_per_group() == 1) return true;
  // The forward lead over cuDNN is about a tenth at 512 pairs, `16->32 3x3`, and in 16 bits at 256, `8->32 3x3 bf16`.
  return direct::has_tiled_filter(g) && (g.in_per_group() <= 4 || channel_pairs(g) <= (is_16_bit(call) ? 256 : 512));
}

/// It leads up to `32->64 3x3 tf32` in the forward pass and `64->128 3x3 tf32` in the gradients; cuDNN has faster
/// instructions for wider layers. Other filters, odd channels and small images would leave much of its tiles empty.
bool mma_suits(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  return allow_tf32() && g.filter_height == 3 && g.filter_width == 3 && g.in_channels % 16 == 0 &&
         g.out_channels % 16 == 0 && std::min(g.out_height, g.out_width) >= 8 &&
         g.in_channels * g.out_channels <= (pass_of(call) == ConvPass::forward ? 32 * 64 : 64 * 128);
}
#endif

struct TableRow {
  Kernel (*kernel)();
  int priority;
  bool (*suits)(const Call&);  // null: whatever it accepts
  std::vector<const char*> ops;
};

bool add_conv_kernels() {
  const char *y = "conv2d", *dx = "conv2d_input_grad", *dw = "conv2d_weight_grad";
  const char *relu_y = "conv2d_relu", *relu_dx = "conv2d_input_relu_grad", *relu_dw = "conv2d_parameter_grads";
  const TableRow table[] = {
      {cpu_conv, 0, nullptr, {y, dx, dw, relu_y, relu_dx}},
      {plain_conv_on_cpu, 0, nullptr, {relu_dw}},
#ifdef KILN_WITH_CUDA
      {few_channels_conv, 30, few_channels_suits, {y, dw, relu_y, relu_dw}},
      {depthwise_conv, 25, depthwise_suits, {y, dx, dw}},
      {pointwise_conv, 25, pointwise_suits, {y, dx, dw}},
      {direct_conv, 20, direct_suits, {y, dx, dw}},
      {mma_conv, 15, mma_suits, {y, dx, dw, relu_dx}},
      {window_conv, 7, nullptr, {y, dx, dw}},
#ifdef KILN_WITH_CUDNN
      {cudnn_conv, 10, nullptr, {y, dx, dw}},
#endif
      {matmul_conv, 5, nullptr, {y, dx, dw}},
      {plain_conv_on_cuda, 0, nullptr, {relu_y, relu_dx, relu_dw}},
#endif
  };
  for (const TableRow& row : table) {
    Kernel kernel = row.kernel();
    kernel.priority = row.priority;
    kernel.suits = row.suits;
    for (const char* op : row.ops) {
      // A GPU kernel that also runs an op's twin with a relu does so at no further cost.
      const char* const with_relu = op == y ? relu_y : op == dx ? relu_dx : op == dw ? relu_dw : nullptr;
      kernel.has_epilogue = kernel.device == DeviceType::cuda && std::ranges::count(row.ops, with_relu) > 0;
      add_kernel(op, kernel);
    }
  }
  return true;
}

[[maybe_unused]] const bool has_conv_kernels = add_conv_kernels();

}  // namespace
}  // namespace kiln::detail::conv
