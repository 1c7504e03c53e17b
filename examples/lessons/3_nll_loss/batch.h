// What lesson 3's kernels need to know of a call.
#pragma once

#include "harness/steps.h"
#include "kiln/kernel/builtin_attrs.h"

namespace lesson {

/// Log-probabilities [rows, classes], and a target class for each row.
struct Batch {
  const float* log_probs;
  const int64_t* targets;
  int rows, classes;
  int64_t ignore_index;

  /// kiln's own kernel reports a target that is out of range; these pass over it.
  __device__ bool counts(int64_t target) const { return target != ignore_index && target >= 0 && target < classes; }

  /// Minus the log-probability of the row's target. It is 0 for a target that does not count, and past the last row.
  __device__ float loss(int row) const {
    if (row >= rows) return 0;
    const int64_t target = targets[row];
    return counts(target) ? -log_probs[row * classes + target] : 0;
  }
};

inline Batch batch_of(const Call& call) {
  const kiln::Tensor& log_probs = call.input(0);
  return {in<float>(call, 0), in<int64_t>(call, 1), static_cast<int>(log_probs.size(0)),
          static_cast<int>(log_probs.size(1)), call.attrs<kiln::NllLossAttrs>().ignore_index};
}

/// Whether the call has this reduction and no class weights, on a matrix that is small enough for `int` indices.
inline bool is_batch_with(const Call& call, kiln::Reduction reduction) {
  const kiln::Tensor& log_probs = call.input(0);
  return call.attrs<kiln::NllLossAttrs>().reduction == reduction && !call.has_input(2) && log_probs.rank() == 2 &&
         log_probs.size(1) > 0 && log_probs.numel() <= 1 << 30;
}

}  // namespace lesson
