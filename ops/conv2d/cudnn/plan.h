#pragma once

#include <array>
#include <compare>
#include <optional>

#include "conv2d/cudnn/descriptor.h"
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

/// One of cuDNN's engines, which are its algorithms, with values for its settings.
struct Suggestion {
  Descriptor heuristics;  // holds the problem's description
  Descriptor configuration;

  Descriptor engine() const;
  bool has_note(cudnnBackendNumericalNote_t note) const;
  /// Whether it rounds its inputs no further than the problem allows.
  bool keeps_dtype(const CudnnProblem& problem) const;
  /// Whether it also keeps the precision of its sums, and repeats its bits.
  bool is_acceptable(const CudnnProblem& problem) const;
};

/// What cuDNN's heuristics offer, best first.
std::vector<Suggestion> suggestions(Device device, const CudnnProblem& problem, cudnnBackendHeurMode_t mode);

struct CudnnPlan {
  Suggestion suggestion;
  Descriptor descriptor;
  size_t workspace_bytes;
};

/// Nothing if the engine declines after all.
std::optional<CudnnPlan> make_plan(Device device, const Suggestion& suggestion);

/// The first engine that cuDNN's heuristics offer which repeats its bits and keeps the precision; null if there is
/// none. Plans are kept. A problem's first look-up must not happen during graph capture.
const CudnnPlan* find_cudnn_plan(Device device, const CudnnProblem& problem);

/// Queues the plan on the stream, for the addresses of x, the weight and y.
void execute(Device device, cudaStream_t stream, const CudnnPlan& plan, const std::array<void*, 3>& addresses,
             void* workspace);

}  // namespace kiln::detail::conv::cudnn
