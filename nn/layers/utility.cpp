#include "kiln/nn/utility.h"

#include "kiln/ops/random.h"
#include "layers/layer_tools.h"

namespace kiln::nn {

Dropout::Dropout(double p) : p_(p) { require_in("Dropout", p >= 0 && p <= 1, "p must be in [0, 1] but is ", p); }

Tensor Dropout::operator()(const Tensor& x) const { return run_as(*this, dropout, x, p_, is_training()); }

std::string Dropout::extra_repr() const { return detail::concat("p=", p_); }

Dropout2d::Dropout2d(double p) : p_(p) { require_in("Dropout2d", p >= 0 && p <= 1, "p must be in [0, 1] but is ", p); }

Tensor Dropout2d::operator()(const Tensor& x) const { return run_as(*this, dropout2d, x, p_, is_training()); }

std::string Dropout2d::extra_repr() const { return detail::concat("p=", p_); }

Tensor Flatten::operator()(const Tensor& x) const {
  const detail::ErrorScope scope(path());
  return x.flatten(first_, last_);
}

std::string Flatten::extra_repr() const {
  return first_ == 1 && last_ == -1 ? "" : detail::concat(first_, ", ", last_);
}

}  // namespace kiln::nn
