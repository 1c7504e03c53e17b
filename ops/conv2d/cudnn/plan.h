#pragma once

#include <array>
#include <compare>

#include "conv2d/geometry.h"

namespace kiln::detail::conv::cudnn {

/// A convolution as cuDNN sees it: padded alike on opposite sides, with x, the weight and y in one layout, without
/// gaps and aligned to `cudnn_alignment`.
struct CudnnProblem {
  ConvPass pass;
  DType dtype;
  bool channels_last;
  bool tf32;
  std::array<std::array<int64_t, 4>, 3> shapes;
  std::array<int64_t, 2> stride, padding, dilation;

  friend auto operator<=>(const CudnnProblem&, const CudnnProblem&) = default;
};

inline constexpr size_t cudnn_alignment = 16;

struct CudnnPlan;

/// The first engine that cuDNN's heuristics offer which repeats its bits and keeps the precision; null if there is
/// none. Plans are kept. A problem's first look-up must not happen during graph capture.
const CudnnPlan* find_cudnn_plan(Device device, const CudnnProblem& problem);

size_t workspace_bytes(const CudnnPlan& plan);

/// Queues the plan on the call's stream, for the addresses of x, the weight and y.
void execute(const Call& call, const CudnnPlan& plan, const std::array<void*, 3>& addresses, void* workspace);

}  // namespace kiln::detail::conv::cudnn
