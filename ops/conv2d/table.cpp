// Which kernel runs a convolution. Dispatch tries them from the highest priority down, and takes the first that both
// accepts the call (it can run it, which its own folder decides) and suits it (it should, which is decided here).
//
// The bounds come from `./dev bench convolutions --each` on an H100, which times every kernel on some 100 layers. A
// case in backquotes is one of those.
#include <algorithm>

#include "conv2d/common/images.h"
#include "conv2d/direct/direct.h"
#include "conv2d/kernels.h"
#include "kiln/detail/dispatch.h"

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
bool has_tensor_cores(const Call& call) { return is_16_bit(call) || allow_tf32(); }

bool is_weight_grad(const Call& call) { return pass_of(call) == ConvPass::weight_grad; }
bool is_sequence(const ConvGeometry& g) { return g.in_height == 1; }
bool is_strided(const ConvGeometry& g) { return g.stride_height * g.stride_width > 1; }
/// One channel lies in both layouts, so the other side decides.
bool has_channels_last(const Call& call) {
  const auto [x, weight, y] = operands_of(call);
  return lies_channels_last(x) || lies_channels_last(y);
}

/// With fewer outputs, gathering the patches takes longer than the arithmetic, and most threads have none to do. A
/// large weight's gradient is faster on the tensor cores, if its patches can fill them: `2d 3->64 k3`.
bool few_channels_suits(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  return g.out_channels >= 16 && (!is_weight_grad(call) || !has_tensor_cores(call) || g.patch_size() <= 9 ||
                                  g.patch_size() * g.out_channels <= 25 * 32);
}

/// A block takes 32 channels.
bool depthwise_lines_suits(const Call& call) { return geometry_of(call).groups >= 4; }

/// It is bound by its instructions. cuDNN's kernels for long filters on sequences, which come here if they are strided,
/// are three times as fast, and those in 16 bits up to twice. That is worth the seconds that it takes to plan only
/// where the images are large.
bool depthwise_suits(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  if (!has_cudnn || g.batch * g.in_channels * g.in_pixels() < 1 << 20) return true;
  if (is_sequence(g) && g.filter_taps() > 9) return false;
  if (is_sequence(g) && is_weight_grad(call)) return true;
  return !is_16_bit(call) || g.batch * g.in_channels * g.in_pixels() < 1 << 22;
}

bool pointwise_suits(const Call& call) { return channel_pairs(geometry_of(call)) > 16; }

/// Its tiles are many rows high, which a sequence leaves empty. Channels-last images must be copied to and fro.
bool direct_suits(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const int64_t pairs = channel_pairs(g), fewer = std::min(g.in_per_group(), g.out_per_group());
  if (g.groups > 1 && g.in_per_group() == 1)
    return !has_cudnn || (!is_sequence(g) && !has_channels_last(call) && direct::has_tiled_filter(g));
  if (is_sequence(g) || !direct::has_tiled_filter(g)) return false;
  if (pass_of(call) == ConvPass::input_grad && is_strided(g) && g.groups == 1 && has_tensor_cores(call)) return false;
  if (has_channels_last(call) && fewer > 1) return (g.groups == 1 || is_weight_grad(call)) && pairs <= 16;
  if (has_channels_last(call) && pairs > 16) return !is_strided(g) && !is_16_bit(call);
  if (!has_tensor_cores(call)) return g.in_per_group() <= 4 || pairs <= 512;
  if (g.filter_taps() == 1 && !is_weight_grad(call)) return pairs <= 16;
  return pairs <= 64 || (fewer <= 3 && g.filter_taps() <= 16 && (!is_strided(g) || g.in_channels == 1));
}

/// It leads up to `2d 64->64 k3` in the forward pass, and in twice and four times as many pairs in the two gradients;
/// cuDNN has faster instructions for wider layers. Other filters, few or odd channels and small images would leave much
/// of its tiles empty.
bool mma_suits(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  return allow_tf32() && g.filter_height == 3 && g.filter_width == 3 && g.in_channels >= 32 &&
         g.in_channels % 16 == 0 && g.out_channels >= 12 && std::min(g.out_height, g.out_width) >= 8 &&
         channel_pairs(g) <= (pass_of(call) == ConvPass::forward ? 64 * 64
                              : is_weight_grad(call)             ? 128 * 128
                                                                 : 64 * 128);
}

/// Patches that hardly overlap are copied once, and then make a plain matrix product: `2d 3->384 k16 s16`.
bool has_large_patches(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  return pass_of(call) != ConvPass::input_grad && g.groups == 1 && g.in_channels < 8 && g.stride_width >= 8 &&
         g.patch_size() >= (is_16_bit(call) && is_weight_grad(call) ? 64 : 256);
}

/// Whether the window kernels are of use for a layer of up to `most_weights` in each group.
bool is_narrow(const Call& call, int64_t most_weights) {
  const ConvGeometry g = geometry_of(call);
  const int64_t taps = g.filter_taps(), pack = is_16_bit(call) ? 8 : 4;
  // On sequences cuDNN leads from `1d 64->128 k3 d64` on.
  const int64_t most_pairs = is_sequence(g) && taps > 1 ? std::max<int64_t>(64 * 64, 64 * 64 * 4 / taps) : 64 * 64;
  if (channel_pairs(g) * taps > most_weights || channel_pairs(g) > most_pairs || has_large_patches(call)) return false;
  if ((taps == 1 && !is_strided(g)) || (g.groups > 1 && g.in_per_group() < 8)) return false;
  // Channels are padded to a pack, or as outputs to 16, and that costs as much as the real ones where taps are many.
  if (pass_of(call) == ConvPass::input_grad)
    return taps <= 49 || g.in_per_group() * g.stride_height * g.stride_width >= 8;
  if (g.in_per_group() >= pack) return true;
  if (!is_16_bit(call)) return taps <= 100;
  if (!is_weight_grad(call) && has_channels_last(call) && taps <= 16) return true;  // cuDNN can take 8 times its best
  return g.out_per_group() <= 64 && taps <= (is_weight_grad(call) || is_sequence(g) ? 48 : 100);
}

/// cuDNN is at its best where it need neither transpose nor pad, and least so in a weight's gradient. It has
/// kernels for many narrow groups, but runs a few wide ones in turn: `2d 96->192 k3 g2`.
bool window_suits(const Call& call) {
  const ConvGeometry g = geometry_of(call);
  const bool needs_no_copy = has_channels_last(call) && g.in_per_group() % 8 == 0 && g.out_per_group() % 8 == 0;
  const bool cudnn_is_fast =
      needs_no_copy && !is_weight_grad(call) && (is_16_bit(call) || pass_of(call) == ConvPass::forward);
  if (!has_cudnn) return g.in_per_group() > 1 || g.groups == 1;
  if (g.groups >= 8 && needs_no_copy && is_16_bit(call)) return false;
  if (g.groups > 1 && g.groups < 8 && pass_of(call) != ConvPass::input_grad && g.in_per_group() >= 8 && !is_sequence(g))
    return channel_pairs(g) <= 64 * 96;
  return is_narrow(call, cudnn_is_fast ? 32 * 32 * 11 : 32 * 64 * 16) &&
         (is_sequence(g) || channel_pairs(g) <= 32 * 96);
}

/// Its tiles are 64 channels deep and at least as wide. Where it saves no launch, cuBLASLt leads for a 1 by 1 filter,
/// and cuDNN where many channels become few.
bool pipelined_suits(const Call& call, const Savings& savings) {
  const ConvGeometry g = geometry_of(call);
  const int64_t read = call.input(0).size(1), written = call.output().size(1);
  const bool narrows = has_cudnn && !is_weight_grad(call) && written <= 64 && read > written;
  return std::min(g.in_channels, g.out_channels) >= 48 && (savings.launches > 0 || (g.filter_taps() > 1 && !narrows));
}

#ifdef KILN_WITH_CUDNN
bool cudnn_suits(const Call& call) { return !has_large_patches(call); }

/// With its sizes built in, and the work after it taken in, the window kernel leads in wider layers too.
std::optional<EpiloguePlan> plan_in_place_of_cudnn(const Call& call) {
  return is_narrow(call, 32 * 64 * 16) ? plan_window_epilogue(call) : std::nullopt;
}
#endif
#endif

/// With fewer channels its vectors are short.
bool cpu_depthwise_suits(const Call& call) { return geometry_of(call).in_channels >= 16; }

struct TableRow {
  Kernel (*kernel)();
  int priority;
  bool (*suits)(const Call&);  // null: whatever it accepts
  std::optional<EpiloguePlan> (*plan_epilogue)(const Call&) = nullptr;
  bool has_input_grad = true;
};

constexpr TableRow kernel_table[] = {
    {cpu_depthwise_conv, 1, cpu_depthwise_suits},
    {cpu_conv, 0, nullptr, plan_cpu_epilogue},
#ifdef KILN_WITH_CUDA
    {few_channels_conv, 30, few_channels_suits, plan_few_channels_epilogue, false},
    {depthwise_lines_conv, 27, depthwise_lines_suits},
    {depthwise_conv, 25, depthwise_suits},
    {pointwise_conv, 25, pointwise_suits},
    {direct_conv, 20, direct_suits},
    {mma_conv, 15, mma_suits, plan_mma_epilogue},
    {window_conv, 12, window_suits, plan_window_epilogue},
#ifdef KILN_WITH_CUDNN
    {cudnn_conv, 10, cudnn_suits, plan_in_place_of_cudnn},
#endif
    {matmul_conv, 5, nullptr},
#endif
};

std::optional<EpiloguePlan> plan_epilogue(const Call& call, const Savings& savings) {
#ifdef KILN_WITH_CUDA
  if (call.device().is_cuda() && pipelined_suits(call, savings)) {
    if (std::optional<EpiloguePlan> plan = plan_pipelined_epilogue(call, savings)) return plan;
  }
#endif
  if (pass_of(call) == ConvPass::forward && call.outputs().size() > 1) return {};
  const Kernel& chosen = CallAccess::kernel(call);
  const auto* const row = std::ranges::find_if(kernel_table, [&](const TableRow& other) {
    const Kernel kernel = other.kernel();
    return other.plan_epilogue != nullptr && kernel.name == chosen.name && kernel.device == chosen.device;
  });
  std::optional<EpiloguePlan> plan = row != std::end(kernel_table) ? row->plan_epilogue(call) : std::nullopt;
  return plan && (savings.launches > 0 || plan->name == "window") ? plan : std::nullopt;  // only that gains by itself
}

bool add_conv_kernels() {
  for (const TableRow& row : kernel_table) {
    Kernel kernel = row.kernel();
    kernel.priority = row.priority;
    kernel.suits = row.suits;
    kernel.has_epilogue =
        row.plan_epilogue != nullptr || kernel.device == DeviceType::cuda;  // `pipelined` stands in for any
    add_kernel("conv2d", kernel);
    add_kernel("conv2d_weight_grad", kernel);
    if (row.has_input_grad) add_kernel("conv2d_input_grad", kernel);
  }
  for (const DeviceType device : {DeviceType::cpu, DeviceType::cuda}) {
    add_epilogue_host("conv2d", device, {.plan = plan_epilogue, .takes_moments = true});
    add_epilogue_host("conv2d_input_grad", device, {plan_epilogue});
    add_epilogue_host("conv2d_weight_grad", device, {plan_epilogue, EpilogueHost::SideSum{.input = 1, .kept_dim = 1}});
  }
  return true;
}

[[maybe_unused]] const bool has_conv_kernels = add_conv_kernels();

}  // namespace
}  // namespace kiln::detail::conv
