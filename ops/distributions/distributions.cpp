#include "kiln/distributions.h"

#include <cfloat>
#include <cmath>
#include <numbers>

#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/dtypes.h"
#include "kiln/kernel/require.h"
#include "kiln/ops.h"

namespace kiln::distributions {
namespace {

double log_root_two_pi() { return 0.5 * std::log(2 * std::numbers::pi); }

Shape shape_of_samples(Shape shape, const Shape& batch) {
  for (const int64_t size : shape) require_in("sample", size >= 0, "the sample's shape is ", shape);
  for (const int64_t size : batch) shape.push_back(size);
  return shape;
}

/// A compiled step has no values to look at.
bool can_validate(bool is_wanted) { return is_wanted && detail::current_tracer() == nullptr; }

/// An error that shows the first of `values` at which `is_valid` does not hold.
void require_each(const char* name, const Tensor& is_valid, const Tensor& values, const char* rule) {
  if (all(is_valid).item<bool>()) return;
  const auto place = argmin(is_valid.to(DType::i64)).item<int64_t>();
  detail::fail_in(name, rule, ", but number ", place, " of ", values.shape(), " is ",
                  values.reshape({-1})[place].item<double>());
}

Tensor is_number(const Tensor& x) { return x <= INFINITY; }

const Tensor& given_one(const char* name, const ProbsOrLogits& given) {
  require_in(name, given.probs.defined() != given.logits.defined(), "needs either probs or logits, but got ",
             given.probs.defined() ? "both" : "neither");
  const Tensor& parameter = given.probs.defined() ? given.probs : given.logits;
  require_in(name, is_floating(parameter.dtype()), "needs floating probs or logits but got ", parameter.dtype());
  return parameter;
}

/// Just inside (0, 1), so that logarithms and their gradients are finite.
Tensor off_the_ends(const Tensor& probs) {
  const Tensor wide = probs.to(compute_dtype(probs.dtype()));
  const double margin = wide.dtype() == DType::f64 ? DBL_EPSILON : FLT_EPSILON;
  return clamp(wide, margin, 1 - margin);
}

/// Minus the logarithm of a Bernoulli's probability of `target`, or its mean if that is itself a probability.
Tensor surprise(const Tensor& logits, const Tensor& target) {
  const Shape shape = broadcast_shapes(logits.shape(), target.shape());
  return binary_cross_entropy_with_logits(logits.expand(shape), target.to(logits.dtype()).expand(shape),
                                          {.reduction = Reduction::none});
}

}  // namespace

Tensor Distribution::sample(const Shape& sample_shape) const {
  const NoGrad no_grad;
  return draw(shape_of_samples(sample_shape, batch_shape()));
}

Normal::Normal(const Operand& loc, const Operand& scale, const NormalOptions& options) {
  TensorOptions like;  // a number goes by the tensor beside it
  for (const Operand* each : {&loc, &scale}) {
    if (!each->is_tensor()) continue;
    const Tensor& tensor = each->tensor();
    require_in("Normal", tensor.defined() && is_floating(tensor.dtype()), "loc and scale must be floating");
    like = {like.dtype ? promote_types(*like.dtype, tensor.dtype()) : tensor.dtype(), tensor.device()};
  }
  like.dtype = like.dtype.value_or(DType::f32);
  loc_ = loc.is_tensor() ? loc.tensor().to(*like.dtype) : full({}, loc.number(), like);
  scale_ = scale.is_tensor() ? scale.tensor().to(*like.dtype) : full({}, scale.number(), like);
  require_in("Normal", loc_.device() == scale_.device(), "loc is on ", loc_.device(), " but scale on ",
             scale_.device());
  if (can_validate(options.validate_args)) {
    require_each("Normal", is_number(loc_), loc_, "loc must not be NaN");
    require_each("Normal", scale_ > 0, scale_, "scale must be positive");
  }
  const Shape shape = broadcast_shapes(loc_.shape(), scale_.shape());
  loc_ = loc_.expand(shape);
  scale_ = scale_.expand(shape);
}

Tensor Normal::draw(const Shape& shape) const { return loc_ + scale_ * randn(shape, loc_.options()); }

Tensor Normal::rsample(const Shape& sample_shape) const { return draw(shape_of_samples(sample_shape, batch_shape())); }

Tensor Normal::log_prob(const Tensor& value) const {
  const Tensor standard = (value - loc_) / scale_;
  return -0.5 * standard * standard - log(scale_) - log_root_two_pi();
}

Tensor Normal::entropy() const { return log(scale_) + (0.5 + log_root_two_pi()); }

Categorical::Categorical(const ProbsOrLogits& given) {
  constexpr const char* name = "Categorical";
  const Tensor& parameter = given_one(name, given);
  require_in(name, parameter.rank() > 0 && parameter.size(-1) > 0,
             "needs one class or more in the last dimension, but got ", parameter.shape());
  if (given.logits.defined()) {
    if (can_validate(given.validate_args)) {
      const Tensor largest = amax(parameter, -1);
      require_each(name, abs(largest) < INFINITY, largest, "each row's largest logit must be finite");
    }
    logits_ = log_softmax(parameter, -1);
    return;
  }
  const Tensor total = sum(parameter, -1, {.keepdim = true});
  if (can_validate(given.validate_args)) {
    require_each(name, parameter >= 0, parameter, "probs must be 0 or more");
    require_each(name, (total > 0) & (total < INFINITY), total, "each row's sum of probs must be positive and finite");
  }
  probs_ = parameter / total;
}

Tensor Categorical::probs() const { return probs_.defined() ? probs_ : exp(logits_); }

Tensor Categorical::logits() const {
  return logits_.defined() ? logits_ : log(off_the_ends(probs_)).to(probs_.dtype());
}

Shape Categorical::batch_shape() const {
  const Tensor& parameter = probs_.defined() ? probs_ : logits_;
  return parameter.shape().slice(0, parameter.rank() - 1);
}

Tensor Categorical::draw(const Shape& shape) const {
  const Tensor weights = probs();
  if (shape.numel() == 0) return zeros(shape, {DType::i64, weights.device()});
  const int64_t rows = batch_shape().numel();
  const Tensor classes = multinomial(weights.reshape({rows, -1}), shape.numel() / rows, {.replacement = true});
  return classes.transpose(0, 1).contiguous().view(shape);
}

Tensor Categorical::log_prob(const Tensor& value) const {
  const Tensor all_classes = logits();
  Shape shape = broadcast_shapes(value.shape(), batch_shape());
  const Tensor index = value.to(DType::i64).expand(shape).unsqueeze(-1);
  shape.push_back(all_classes.size(-1));
  return gather(all_classes.expand(shape), -1, index).squeeze(-1);
}

// A class that is ruled out adds 0, and not 0 times infinity.
Tensor Categorical::entropy() const {
  const Tensor logs = logits();
  return -sum(probs() * where(logs == -INFINITY, 0, logs), -1);
}

Bernoulli::Bernoulli(const ProbsOrLogits& given) : probs_(given.probs), logits_(given.logits) {
  const Tensor& parameter = given_one("Bernoulli", given);
  if (!can_validate(given.validate_args)) return;
  if (logits_.defined()) {
    require_each("Bernoulli", is_number(parameter), parameter, "logits must not be NaN");
  } else {
    require_each("Bernoulli", (parameter >= 0) & (parameter <= 1), parameter, "probs must be in [0, 1]");
  }
}

Tensor Bernoulli::probs() const { return probs_.defined() ? probs_ : sigmoid(logits_); }

Tensor Bernoulli::logits() const {
  if (logits_.defined()) return logits_;
  const Tensor inside = off_the_ends(probs_);
  return (log(inside) - log1p(-inside)).to(probs_.dtype());
}

Tensor Bernoulli::draw(const Shape& shape) const {
  const Tensor chance = probs();
  return (rand(shape, {compute_dtype(chance.dtype()), chance.device()}) < chance).to(chance.dtype());
}

Tensor Bernoulli::log_prob(const Tensor& value) const { return -surprise(logits(), value); }

Tensor Bernoulli::entropy() const { return surprise(logits(), probs()); }

}  // namespace kiln::distributions
