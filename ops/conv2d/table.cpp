// Which kernel runs a convolution. Dispatch tries them from the highest priority down, and takes the first that both
// accepts the call (it can run it, which its own folder decides) and suits it (it should, which is decided here).
//
// Two kernels are each made for one kind of layer, and bounds say where. Of the others, the fastest by the estimates
// of estimate/work.h suits the call. `./dev bench convolutions --each` times them all; a case in backquotes is one of
// its layers.
#include <algorithm>
#include <cmath>

#include "conv2d/estimate/work.h"
#include "conv2d/kernels.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/remembered.h"
#include "kiln/kernel/layout.h"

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

bool is_weight_grad(const Call& call) { return pass_of(call) == ConvPass::weight_grad; }

/// With fewer outputs, gathering the patches takes longer than the arithmetic, and most threads have none to do. A
/// block takes all channels, so many need enough pixels to fill the GPU. A large weight's gradient is faster on the
/// tensor cores, if its patches can fill them: `2d 3->64 k3`. So is any pass of a wide filter, which `window` folds.
bool few_channels_suits(const Call& call) {
  const Layer g = layer_of(call);
  if (g.has_tensor_cores && g.filter_width >= 5 && g.patch_size() > 24) return false;
  if (g.out_channels > 64 && g.batch * g.out_pixels() < 1 << 14) return false;
  return g.out_channels >= 16 && (!is_weight_grad(call) || !g.has_tensor_cores || g.patch_size() <= 9 ||
                                  g.patch_size() * g.out_channels <= 25 * 32);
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

struct Estimate {
  Kernel (*kernel)() = matmul_conv;
  double microseconds = HUGE_VAL;
};

Estimate find_fastest(const Call& call) {
  Estimate best;
  for (const auto& [kernel, work] : work_of_kernels(call)) {
    if (const double time = work.microseconds(); time < best.microseconds) best = {kernel, time};
  }
#ifdef KILN_WITH_CUDNN
  if (best.microseconds < least_cudnn_microseconds(layer_of(call))) return best;
  if (const auto time = cudnn_microseconds(call); time && *time < best.microseconds) best = {cudnn_conv, *time};
#endif
  return best;
}

/// The key has all that a kernel may look at, so that the answer does not depend on which call came first.
Estimate fastest(const Call& call) {
  const auto [x, weight, y] = operands_of(call);
  if (x.numel() == 0 || weight.numel() == 0 || y.numel() == 0) return {};
  std::array<int64_t, 24> placing{call.device().index(), static_cast<int64_t>(x.dtype())};
  auto* next = placing.begin() + 2;
  for (const Tensor* tensor : {&x, &weight, &y, call.has_input(2) ? &call.input(2) : &x}) {
    next = std::ranges::copy(tensor->strides(), next).out;
    *next++ = is_aligned(*tensor, 16) ? 16 : is_aligned(*tensor, 8) ? 8 : 0;
  }
  return remembered(std::pair(layer_of(call), placing), [&] { return find_fastest(call); });
}

template <Kernel (*kernel)()>
bool is_fastest(const Call& call) {
  return fastest(call).kernel == kernel;
}

/// With its sizes built in, and the work after it taken in, the window kernel leads in more layers.
bool window_stands_in(const Call& call, const Savings& savings) {
  constexpr double share_when_compiled = 0.9;
  constexpr double launch_microseconds = 2, bytes_in_a_microsecond = 2.5e6;
  const double saved = savings.launches * launch_microseconds + savings.bytes / bytes_in_a_microsecond;
  return window_conv().accepts(call) &&
         share_when_compiled * window_work(call).microseconds() < fastest(call).microseconds + saved;
}

/// Its tiles are 64 channels deep and at least as wide. Where it saves no launch, cuBLASLt leads for a 1 by 1 filter,
/// and cuDNN where many channels become few.
bool pipelined_suits(const Call& call, const Savings& savings) {
  const ConvGeometry g = geometry_of(call);
  const int64_t read = call.input(0).size(1), written = call.output().size(1);
  const bool narrows = has_cudnn && !is_weight_grad(call) && written <= 64 && read > written;
  return std::min(g.in_channels, g.out_channels) >= 48 && (savings.launches > 0 || (g.filter_taps() > 1 && !narrows));
}
#endif

/// With fewer channels its vectors are short.
bool cpu_depthwise_suits(const Call& call) { return geometry_of(call).in_channels >= 16; }

/// From this one on, a GPU's kernels are made for one kind of layer.
[[maybe_unused]] constexpr int least_special_priority = 28;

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
    {mma_conv, 28, mma_suits, plan_mma_epilogue},
    {depthwise_tiles_conv, 25, is_fastest<depthwise_tiles_conv>},
    {depthwise_conv, 25, is_fastest<depthwise_conv>},
    {pointwise_conv, 25, is_fastest<pointwise_conv>},
    {direct_conv, 20, is_fastest<direct_conv>},
    {window_conv, 12, is_fastest<window_conv>},
#ifdef KILN_WITH_CUDNN
    {cudnn_conv, 10, is_fastest<cudnn_conv>},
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
    return kernel.name == chosen.name && kernel.device == chosen.device;
  });
  if (row == std::end(kernel_table)) return {};
#ifdef KILN_WITH_CUDA
  const bool is_estimated = call.device().is_cuda() && row->priority < least_special_priority;
  if (row->kernel == window_conv || (is_estimated && window_stands_in(call, savings)))
    return plan_window_epilogue(call);
#endif
  return row->plan_epilogue != nullptr && savings.launches > 0 ? row->plan_epilogue(call) : std::nullopt;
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
