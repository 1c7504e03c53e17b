#pragma once

#include <array>
#include <compare>
#include <map>
#include <optional>

#include "conv2d/cudnn/descriptor.h"
#include "conv2d/estimate/work.h"

namespace kiln::detail::conv::cudnn {

/// A convolution as cuDNN sees it: padded alike on opposite sides, with x, the weight and y in one layout, without
/// gaps and aligned to `cudnn_alignment`.
struct CudnnProblem {
  Layer layer;
  DType dtype;

  /// Of x, the weight and y.
  std::array<Shape, 3> shapes() const;

  friend auto operator<=>(const CudnnProblem&, const CudnnProblem&) = default;
};

inline constexpr size_t cudnn_alignment = 16;

using Knob = cudnnBackendKnobType_t;

/// One of cuDNN's engines, which are its algorithms, with values for its settings.
struct Suggestion {
  Descriptor heuristics;  // holds the problem's description
  Descriptor configuration;

  Descriptor engine() const;
  std::map<Knob, int64_t> knobs() const;
  bool has_note(cudnnBackendNumericalNote_t note) const;
  /// If so, making its plan takes about a second.
  bool is_compiled_at_run_time() const;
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

struct Contender {
  Suggestion suggestion;
  double microseconds;            // infinite if not known
  std::optional<CudnnPlan> plan;  // made at once, unless that would compile a kernel
};

/// A thread's `library_state`.
struct Cudnn {
  Cudnn();

  cudnnHandle_t handle = nullptr;
  std::map<CudnnProblem, std::vector<Contender>> contenders;  // the fastest first
};

/// Nothing if the engine declines after all.
std::optional<CudnnPlan> make_plan(Device device, const Suggestion& suggestion);

/// Nothing for an engine of a kind whose time is not known.
std::optional<Work> work_of(const Layer& layer, const Suggestion& suggestion, size_t workspace_bytes);

/// cuDNN does not note this of every such engine.
bool is_winograd(const Layer& layer, const Suggestion& suggestion);

/// The estimate for the plan that `find_cudnn_plan` would give, if there is any. It compiles nothing.
std::optional<double> estimate_microseconds(Device device, const CudnnProblem& problem);

/// Of the first few engines that each of cuDNN's heuristics offers, and that repeat their bits and keep the precision,
/// the fastest by the estimates; null if there is none. Plans are kept. A problem's first look-up must not happen
/// during graph capture.
const CudnnPlan* find_cudnn_plan(Device device, const CudnnProblem& problem);

/// Queues the plan on the stream, for the addresses of x, the weight and y.
void execute(Device device, cudaStream_t stream, const CudnnPlan& plan, const std::array<void*, 3>& addresses,
             void* workspace);

}  // namespace kiln::detail::conv::cudnn
