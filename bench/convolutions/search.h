#pragma once

#include <string>
#include <vector>

#include "conv2d/cudnn/plan.h"

namespace bench {

/// One of the ways in which cuDNN can run a problem.
struct Engine {
  std::string name;  ///< Its places in the lists of the heuristics A and B, its number, and letters for its notes.
  bool is_deterministic;
  kiln::detail::conv::cudnn::CudnnPlan plan;
  std::optional<kiln::detail::conv::Work> work = {};  ///< If kiln would weigh it.
};

/// What a search tries: the first ten suggestions of heuristic A, as PyTorch's does, the first three of B, and of each
/// the first three that kiln would accept.
std::vector<Engine> engines_to_search(kiln::Device device, const kiln::detail::conv::cudnn::CudnnProblem& problem);

}  // namespace bench
