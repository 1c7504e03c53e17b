// What lesson 4's kernels need to know of a call.
#pragma once

#include "harness/steps.h"
#include "kiln/kernel/builtin_attrs.h"

namespace lesson {

/// Whether this is a matrix that is not empty, and small enough for `int` indices.
inline bool is_matrix(const kiln::Tensor& x) { return x.rank() == 2 && x.numel() > 0 && x.numel() <= 1 << 30; }

inline unsigned rows_of(const kiln::Tensor& x) { return static_cast<unsigned>(x.size(0)); }
inline int classes_of(const kiln::Tensor& x) { return static_cast<int>(x.size(1)); }

/// Whether a call of cross_entropy, or of its gradient, has a loss for each row, and no class weights or smoothing.
inline bool is_plain_cross_entropy(const Call& call) {
  const auto& attrs = call.attrs<kiln::CrossEntropyAttrs>();
  return attrs.loss.reduction == kiln::Reduction::none && attrs.smoothing == 0 && !call.has_input(2);
}

/// The target class of each row.
struct Targets {
  const int64_t* values;
  int classes;
  int64_t ignore_index;

  /// -1 if the row is to be ignored. kiln's own kernels report a target that is out of range; these ignore it too.
  __device__ int of(int row) const {
    const int64_t target = values[row];
    return target != ignore_index && target >= 0 && target < classes ? static_cast<int>(target) : -1;
  }
};

inline Targets targets_of(const Call& call, const kiln::Tensor& logits) {
  return {in<int64_t>(call, 1), classes_of(logits), call.attrs<kiln::CrossEntropyAttrs>().loss.ignore_index};
}

}  // namespace lesson
