// Convolution by cuDNN. It wants all three tensors in one layout, so input 0 sets that, and an operand that lies
// otherwise passes through scratch.
#include <optional>

#include "conv2d/common/images.h"
#include "conv2d/common/repack.h"
#include "conv2d/common/scratch_layout.h"
#include "conv2d/cudnn/plan.h"
#include "conv2d/kernels.h"
#include "kiln/kernel/cuda_error.h"
#include "kiln/kernel/require.h"

namespace kiln::detail::conv {
namespace cudnn {
namespace {

constexpr const char* plan_is_stale = "allow_tf32 changed after this call was planned";

bool pads_evenly(int64_t in, int64_t out, int64_t filter, int64_t stride, int64_t dilation, int64_t pad) {
  const int64_t room = in + 2 * pad - (filter - 1) * dilation;
  return room > 0 && ceil_div(room, stride) == out;
}

/// An input of one channel lies in both layouts, so there y decides.
bool wants_channels_last(const Call& call) {
  return lies_channels_last(call.input(0).size(1) == 1 ? operands_of(call).y : call.input(0));
}

class CudnnConvolution {
 public:
  explicit CudnnConvolution(const Call& call) : call_(call), channels_last_(wants_channels_last(call)) {
    const auto [x, weight, y] = operands_of(call);
    tensors_ = {&x, &weight, &y};
    for (size_t i = 0; i < tensors_.size(); ++i) {
      const Tensor& tensor = *tensors_[i];
      const bool packed = channels_last_ ? is_channels_last(tensor) : tensor.is_contiguous();
      if (!packed || !is_aligned(tensor, cudnn_alignment)) copies_[i] = layout_.add(tensor.nbytes());
    }
  }

  const CudnnPlan* plan() const { return is_expressible() ? find_cudnn_plan(call_.device(), problem()) : nullptr; }

  std::optional<double> microseconds() const {
    constexpr double copied_in_a_microsecond = 1e6;  // bytes
    const auto own = is_expressible() ? estimate_microseconds(call_.device(), problem()) : std::nullopt;
    return own ? std::optional(*own + times(layout_.bytes()) / copied_in_a_microsecond) : own;
  }

  size_t scratch_bytes(const CudnnPlan* chosen) const {
    require(chosen != nullptr, plan_is_stale);
    return layout_.bytes() + chosen->workspace_bytes;
  }

  void run() const {
    const CudnnPlan* const chosen = plan();
    require(scratch_bytes(chosen) <= call_.scratch_bytes(), plan_is_stale);
    const Tensor& output = call_.output();
    size_t written = 0;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      if (tensors_[i] == &output) {
        written = i;
      } else if (copies_[i]) {
        repack(call_, tensors_[i]->shape(), packed(i), buffer_of(*tensors_[i]));
      }
    }
    execute(call_.device(), cuda::stream_of(call_), *chosen, {packed(0).data, packed(1).data, packed(2).data},
            call_.scratch() + layout_.bytes());
    if (call_.has_input(2)) add_bias(call_, output.shape(), packed(written), call_.input(2));
    if (copies_[written]) repack(call_, output.shape(), buffer_of(output), packed(written));
  }

 private:
  /// Most of cuDNN's engines index with 32 bits, and few pad one side more than the other.
  bool is_expressible() const {
    const ConvGeometry g = geometry_of(call_);
    const auto fits = [](const Tensor* tensor) { return tensor->numel() > 0 && tensor->numel() <= INT32_MAX; };
    return std::all_of(tensors_.begin(), tensors_.end(), fits) &&
           pads_evenly(g.in_height, g.out_height, g.filter_height, g.stride_height, g.dilation_height, g.pad_top) &&
           pads_evenly(g.in_width, g.out_width, g.filter_width, g.stride_width, g.dilation_width, g.pad_left);
  }

  CudnnProblem problem() const {
    CudnnProblem problem{layer_of(call_), call_.output().dtype()};
    problem.layer.is_channels_last = channels_last_;
    return problem;
  }

  /// Operand `i` as cuDNN reads or writes it.
  ImageBuffer packed(size_t i) const {
    const Tensor& tensor = *tensors_[i];
    const std::optional<size_t>& copy = copies_[i];
    return {copy ? call_.scratch() + *copy : tensor.raw_data(), tensor.dtype(),
            packed_strides(tensor.shape(), channels_last_)};
  }

  const Call& call_;
  bool channels_last_;
  std::array<const Tensor*, 3> tensors_ = {};
  std::array<std::optional<size_t>, 3> copies_;  // offsets in the scratch
  ScratchLayout layout_;
};

}  // namespace
}  // namespace cudnn

std::optional<double> cudnn_microseconds(const Call& call) { return cudnn::CudnnConvolution(call).microseconds(); }

// It may not overlap, since a cuDNN handle has streams and events of its own, which two calls must not use at once.
Kernel cudnn_conv() {
  return {.name = "cudnn",
          .device = DeviceType::cuda,
          .strided = true,
          .accepts = [](const Call& call) { return cudnn::CudnnConvolution(call).plan() != nullptr; },
          .scratch =
              [](const Call& call) {
                const cudnn::CudnnConvolution convolution(call);
                return convolution.scratch_bytes(convolution.plan());
              },
          .run = [](const Call& call) { cudnn::CudnnConvolution(call).run(); },
          .adds_bias_apart = true};
}

}  // namespace kiln::detail::conv
