// SGD, Adam and AdamW: their options, and the rule that each group's options make.
#include <utility>

#include "kiln/detail/update_rules.h"
#include "kiln/optim/optimizer.h"
#include "optim/options.h"

namespace kiln::optim {

SGD::SGD(const TensorList& parameters, const SGDOptions& options) : SGD(std::vector{SGDGroup{parameters}}, options) {}

SGD::SGD(const std::vector<SGDGroup>& groups, const SGDOptions& options) : Optimizer("SGD"), defaults_(options) {
  require_parameters(name(), groups);
  for (const SGDGroup& group : groups) add_param_group(group);
}

void SGD::add_param_group(const SGDGroup& group) {
  const SGDOptions options{group.lr.value_or(defaults_.lr), group.momentum.value_or(defaults_.momentum),
                           group.dampening.value_or(defaults_.dampening),
                           group.weight_decay.value_or(defaults_.weight_decay),
                           group.nesterov.value_or(defaults_.nesterov)};
  check_option(name(), "momentum", options.momentum);
  check_option(name(), "dampening", options.dampening);
  check_option(name(), "weight_decay", options.weight_decay);
  require_in(name(), !options.nesterov || (options.momentum > 0 && options.dampening == 0),
             "nesterov needs momentum and no dampening, but momentum is ", options.momentum, " and dampening ",
             options.dampening);
  add_group(group.params, options.lr, std::vector<std::string>(options.momentum != 0 ? 1 : 0, "momentum_buffer"));
  options_.push_back(options);
}

void SGD::update_together(size_t group, TensorList inputs, Writes& /*writes*/) const {
  const SGDOptions& options = options_[group];
  const rules::Sgd plain{options.weight_decay};
  if (options.momentum == 0) return rules::apply(plain, std::move(inputs));
  rules::apply(rules::SgdMomentum{plain, options.momentum, options.dampening, options.nesterov}, std::move(inputs));
}

Adam::Adam(const TensorList& parameters, const AdamOptions& options)
    : Adam(std::vector{AdamGroup{parameters}}, options) {}

Adam::Adam(const std::vector<AdamGroup>& groups, const AdamOptions& options) : Adam(groups, options, false) {}

Adam::Adam(const std::vector<AdamGroup>& groups, const AdamOptions& options, bool is_decoupled)
    : Optimizer(is_decoupled ? "AdamW" : "Adam"), defaults_(options), is_decoupled_(is_decoupled) {
  require_parameters(name(), groups);
  for (const AdamGroup& group : groups) add_param_group(group);
}

void Adam::add_param_group(const AdamGroup& group) {
  const AdamOptions options{group.lr.value_or(defaults_.lr), group.betas.value_or(defaults_.betas),
                            group.eps.value_or(defaults_.eps), group.weight_decay.value_or(defaults_.weight_decay)};
  for (const double beta : options.betas) {
    require_in(name(), beta >= 0 && beta < 1, "betas must be in [0, 1), but one is ", beta);
  }
  check_option(name(), "eps", options.eps);
  check_option(name(), "weight_decay", options.weight_decay);
  add_group(group.params, options.lr, {"exp_avg", "exp_avg_sq"});
  options_.push_back(options);
}

void Adam::update_together(size_t group, TensorList inputs, Writes& /*writes*/) const {
  const AdamOptions& options = options_[group];
  rules::apply(rules::Adam(options.betas[0], options.betas[1], options.eps, options.weight_decay, is_decoupled_),
               std::move(inputs));
}

AdamW::AdamW(const TensorList& parameters, const AdamWOptions& options)
    : AdamW(std::vector{AdamGroup{parameters}}, options) {}

AdamW::AdamW(const std::vector<AdamGroup>& groups, const AdamWOptions& options)
    : Adam(groups, {options.lr, options.betas, options.eps, options.weight_decay}, true) {}

}  // namespace kiln::optim
