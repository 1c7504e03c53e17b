#pragma once

#include <optional>

#include "cases.h"
#include "losses.h"

namespace bench {

/// Microseconds for one call.
struct Time {
  double median = 0;
  double spread = 0;  ///< Between the samples' quartiles, as a share of the median.
};

/// What PyTorch made of one case.
struct PeerFigures {
  std::map<std::string, double> modes_us = {};  ///< In each way that it was run.
  std::optional<double> peak_mib = {};          ///< Of its eager training step on a GPU.
};

/// What is known of a compiled step, besides its time when it is fixed.
struct StepFigures {
  Losses losses, eager_losses;
  double chance = 0;      ///< The loss of a guess.
  double peak_mib = 0;    ///< Allocated, from before the model is made to the last checked step.
  double default_us = 0;  ///< The time of a step without `fixed`, whose host code runs at each call.
  std::optional<double> first_call_s = {}, warm_call_s = {};  ///< With empty caches, and with those that this left.
};

/// What is known of one case.
struct Result {
  Case source;
  std::string error = {};  ///< Why it was not timed; empty if it was.
  Time time = {};
  double bytes = 0, operations = 0;  ///< The least that a call must move and compute.
  int copies = 0, calls = 0;         ///< A sample makes so many calls, which rotate among so many copies of the data.
  std::vector<KernelLog::Entry> kernels = {};    ///< Of one call.
  std::optional<double> launches = {};           ///< Nodes that one call adds to a CUDA graph.
  std::map<std::string, double> kernel_us = {};  ///< With each kernel forced.
  std::string plan = {};                         ///< What `explain` says of a compiled step.
  std::optional<StepFigures> step = {};
  PeerFigures peer = {};

  bool is_timed() const { return error.empty(); }
  /// The time of the peer's fastest mode.
  std::optional<double> peer_us() const {
    std::optional<double> best;
    for (const auto& [mode, us] : peer.modes_us) best = std::min(us, best.value_or(us));
    return best;
  }
};

}  // namespace bench
