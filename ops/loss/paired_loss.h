#pragma once

#include <cmath>

#include "kiln/autocast.h"
#include "kiln/detail/expands_to.h"
#include "kiln/kernel.h"

namespace kiln::losses {

/// What the losses that compare two tensors element by element share. They work in the compute dtype and round once:
/// in f16, a square overflows and a mean's gradient underflows long before the loss does.
class PairedLoss {
 public:
  PairedLoss(const char* name, const Tensor& x, const Tensor& target)
      : name_(name), shape_(x.shape()), dtype_(promote_types(x.dtype(), target.dtype())) {
    require_in(name, x.shape() == target.shape(), "the input is ", x.shape(), " but the target is ", target.shape(),
               ": their shapes must be equal");
    require_in(name, is_floating(dtype_), "needs a floating dtype but got ", x.dtype(), " and ", target.dtype());
    if (autocast_dtype()) dtype_ = compute_dtype(dtype_);
  }

  Tensor widened(const Tensor& x) const { return x.to(compute_dtype(dtype_)); }

  /// A weight, widened; an error unless it broadcasts to the input.
  Tensor weight(const char* what, const Tensor& given) const {
    require_in(name_, detail::expands_to(given.shape(), shape_), what, ' ', given.shape(),
               " does not broadcast to the input's shape ", shape_);
    return widened(given);
  }

  Tensor reduced(const Tensor& terms, Reduction reduction) const {
    if (reduction == Reduction::none) return terms.to(dtype_);
    return (reduction == Reduction::mean ? mean(terms) : sum(terms)).to(dtype_);
  }

 private:
  const char* name_;
  Shape shape_;
  DType dtype_;
};

/// weight * loss, where a weight of 0 silences even an infinite loss.
Tensor weighted(const Operand& weight, const Tensor& loss);

/// `cross_entropy` for a floating target.
Tensor soft_cross_entropy(const Tensor& input, const Tensor& target, const CrossEntropyOptions& options);

}  // namespace kiln::losses
