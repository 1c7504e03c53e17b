#pragma once

#include "kiln/distributed.h"
#include "kiln/stream.h"
#include "ranks.h"

namespace kiln::detail {

/// What the process's Job holds. It outlasts the Job, since a compiled step may.
struct JobState {
  explicit JobState(const distributed::JobOptions& options);

  /// An error before a Job is made.
  static JobState& get();

  bool uses_nccl_for(Device where) const { return nccl_turn.defined() && where == device; }
  /// Whether a sum is more than a copy.
  bool communicates() const { return ranks.size() > 1 || nccl_turn.defined(); }

  Ranks ranks;
  Device device;
  /// Every sum declares that it writes its transport's turn, so that a plan keeps them all, and in their order.
  Tensor mpi_turn, nccl_turn;
  Stream nccl_stream;  // on which an eager backward pass sends its buckets
};

}  // namespace kiln::detail
