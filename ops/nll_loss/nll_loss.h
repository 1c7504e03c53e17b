#pragma once

#include <functional>

#include "kiln/detail/kernel_tools.h"
#include "kiln/detail/nll_loss_grad.h"
#include "kiln/kernel/builtin_attrs.h"
#include "kiln/ops/loss.h"

/// The negative log-likelihood loss. Each sample has a log-probability for each class, and a target, its true class.
/// Its loss is -weight[target] * log_probs[target], and the op gives all of those, their sum or their mean. The
/// gradient is therefore zero everywhere but at the targets. Here is what the kernels of both ops share.
///
///   nll_loss(log_probs, target, weight?) -> loss, divisor
///   nll_loss_grad(dy, target, weight?, divisor?) -> the gradient of log_probs
///
/// The divisor is the total weight for a mean, else 1. It has the compute dtype: 70,000 targets overflow an f16.
namespace kiln::nll {

using Attributes = NllLossAttrs;

/// Checks the target and the weight, inputs 1 and 2, against the scores that errors call `name`.
void check_labels(const Call& call, const char* name, const Shape& scores, DType dtype);

/// Calls `loss(scores, target)`. The kernels need contiguous scores, so those whose classes lie last in memory, or
/// first, are given as a view that is. Their gradient then lies as they do.
Tensor without_copying(const Tensor& scores, const Tensor& target,
                       const std::function<Tensor(const Tensor&, const Tensor&)>& loss);

inline Shape loss_shape(const Call& call, const Attributes& attributes) {
  return attributes.reduction == Reduction::none ? call.input(1).shape() : Shape{};
}

/// The targets of log_probs seen as [outer, classes, inner], in row-major order.
struct Targets {
  const int64_t* values;
  int64_t count, classes, inner, ignore_index;

  Targets(const Call& call, const Shape& log_probs, const Attributes& attributes)
      : values(call.in<int64_t>(1)),
        count(call.input(1).numel()),
        classes(log_probs[class_dim(log_probs)]),
        inner(around_dim(log_probs, class_dim(log_probs)).inner),
        ignore_index(attributes.ignore_index) {}

  KILN_HOST_DEVICE bool counts(int64_t target) const {
    return target != ignore_index && static_cast<uint64_t>(target) < static_cast<uint64_t>(classes);
  }
  KILN_HOST_DEVICE bool is_bad(int64_t target) const { return target != ignore_index && !counts(target); }
};

/// The summed losses and weights of some targets.
template <class C>
struct alignas(2 * sizeof(C)) Sums {
  C loss, weight;

  KILN_HOST_DEVICE Sums operator+(const Sums& other) const { return {loss + other.loss, weight + other.weight}; }
};

/// -weight * value, where a weight of 0 silences even an infinite value.
template <class C>
KILN_HOST_DEVICE C weighted_loss(C weight, C value) {
  return weight == 0 ? C{0} : -weight * value;
}

/// Where the results of the forward op go.
template <class T>
struct Results {
  void* loss;
  Compute<T>* divisor;
  Reduction reduction;
  bool is_wide;  // whether the loss has the compute dtype in place of T

  explicit Results(const Call& call) : Results(call, call.attrs<Attributes>().reduction) {}
  Results(const Call& call, Reduction how)
      : loss(call.output(0).raw_data()),
        divisor(call.out<Compute<T>>(1)),
        reduction(how),
        is_wide(call.output(0).dtype() != dtype_of<T>) {}

  template <class C>
  KILN_HOST_DEVICE void set_loss(int64_t position, C value) const {
    if (sizeof(T) == sizeof(Compute<T>) || is_wide) {
      static_cast<Compute<T>*>(loss)[position] = static_cast<Compute<T>>(value);
    } else {
      static_cast<T*>(loss)[position] = convert<T>(value);
    }
  }

  template <class C>
  KILN_HOST_DEVICE void finish(const Sums<C>& sums) const {
    const C by = reduction == Reduction::mean ? sums.weight : C{1};
    *divisor = static_cast<Compute<T>>(by);
    if (reduction != Reduction::none) set_loss(0, by == 0 ? C{0} : sums.loss / by);
  }
};

/// The inputs of the gradient op. It passes over a bad target, which the forward op has reported.
template <class T>
struct Upstream {
  using C = Compute<T>;

  const T* dy;
  const T* weights;
  const C* divisor;
  bool is_reduced;

  explicit Upstream(const Call& call)
      : dy(call.in<T>(0)),
        weights(call.in<T>(2)),
        divisor(call.in<C>(3)),
        is_reduced(call.attrs<GradAttributes>().loss.reduction != Reduction::none) {}

  /// What every element of a reduced loss gets. It depends on no target, so a kernel can load it beside them.
  KILN_HOST_DEVICE C shared_factor() const {
    if (!is_reduced) return 0;
    const C upstream = convert<C>(*dy);
    const C by = divisor == nullptr ? C{1} : *divisor;
    return by == 0 ? C{0} : upstream / by;
  }

  /// The gradient of the log-probability that the target at `position` picks.
  KILN_HOST_DEVICE T gradient(int64_t position, int64_t target, C shared) const {
    const C weight = weights == nullptr ? C{1} : convert<C>(weights[target]);
    return convert<T>(weighted_loss(weight, is_reduced ? shared : convert<C>(dy[position])));
  }
};

inline Targets targets_of_grad(const Call& call) {
  const auto& attributes = call.attrs<GradAttributes>();
  return {call, attributes.shape, attributes.loss};
}

void run_on_cpu(const Call& call);
size_t cpu_scratch(const Call& call);
void run_grad_on_cpu(const Call& call);

}  // namespace kiln::nll
