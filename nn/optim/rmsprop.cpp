#include "kiln/optim/rmsprop.h"

#include "kiln/ops/arithmetic.h"
#include "kiln/ops/math.h"
#include "optim/options.h"

namespace kiln::optim {

RMSprop::RMSprop(const TensorList& parameters, const RMSpropOptions& options)
    : RMSprop(std::vector{RMSpropGroup{parameters}}, options) {}

RMSprop::RMSprop(const std::vector<RMSpropGroup>& groups, const RMSpropOptions& options)
    : Optimizer("RMSprop"), defaults_(options) {
  require_parameters(name(), groups);
  for (const RMSpropGroup& group : groups) add_param_group(group);
}

void RMSprop::add_param_group(const RMSpropGroup& group) {
  const RMSpropOptions options{group.lr.value_or(defaults_.lr),
                               group.alpha.value_or(defaults_.alpha),
                               group.eps.value_or(defaults_.eps),
                               group.weight_decay.value_or(defaults_.weight_decay),
                               group.momentum.value_or(defaults_.momentum),
                               group.centered.value_or(defaults_.centered)};
  require_in(name(), options.alpha >= 0 && options.alpha <= 1, "alpha must be in [0, 1], but is ", options.alpha);
  check_option(name(), "eps", options.eps);
  check_option(name(), "weight_decay", options.weight_decay);
  check_option(name(), "momentum", options.momentum);
  std::vector<std::string> names = {"square_avg"};
  if (options.centered) names.emplace_back("grad_avg");
  if (options.momentum > 0) names.emplace_back("momentum_buffer");
  add_group(group.params, options.lr, std::move(names));
  options_.push_back(options);
}

void RMSprop::update(Update& given) const {
  const RMSpropOptions& options = options_[given.group];
  const double intake = 1 - options.alpha;
  Tensor gradient = given.gradient;
  if (options.weight_decay != 0) gradient = gradient + options.weight_decay * given.parameter;
  Tensor variance = given.state[0] = options.alpha * given.state[0] + intake * gradient * gradient;
  if (options.centered) {
    const Tensor average = given.state[1] = given.state[1] + intake * (gradient - given.state[1]);
    variance = clamp(variance - average * average, 0);  // rounding takes a steady gradient's below 0
  }
  Tensor direction = gradient / (sqrt(variance) + options.eps);
  if (options.momentum > 0) direction = given.state.back() = options.momentum * given.state.back() + direction;
  given.parameter = given.parameter - given.lr * direction;
}

}  // namespace kiln::optim
