#include "kiln/detail/weight_update.h"
#include "optimizer/update.h"

namespace kiln::detail {
namespace {

namespace rules = optim::rules;

template <class Rule>
void call_update_with(const Op& op, const Rule& rule, const WeightUpdate& update) {
  TensorList inputs = {update.lr};
  for (const WeightUpdate::Weight& weight : update.weights) {
    inputs.insert(inputs.end(), {weight.value, weight.gradient});
    inputs.insert(inputs.end(), weight.state.begin(), weight.state.end());
  }
  inputs.insert(inputs.end(), {update.skip, update.norm});
  for (const WeightUpdate::Weight& weight : update.weights) inputs.push_back(weight.copy);
  op.call(std::move(inputs), rules::Settings<Rule>{rule, update.weights.size(), update.max_norm});
}

template <class Rule>
WeightUpdate take_update_apart(const Call& call) {
  const rules::Places<Rule> at(call);
  const auto given = [&](size_t i) { return call.has_input(i) ? call.input(i) : Tensor(); };
  const auto& settings = call.attrs<rules::Settings<Rule>>();
  WeightUpdate update{.weights = {},
                      .lr = call.input(rules::Places<Rule>::lr),
                      .skip = given(at.skip()),
                      .norm = given(at.norm()),
                      .max_norm = settings.max_norm,
                      .call = [op = &call.op(), rule = settings.rule](const WeightUpdate& parts) {
                        call_update_with(*op, rule, parts);
                      }};
  for (size_t i = 0; i < at.count; ++i) {
    TensorList state;
    for (size_t entry = at.steps(i); entry < at.parameter(i + 1); ++entry) state.push_back(call.input(entry));
    update.weights.push_back(
        {call.input(at.parameter(i)), call.input(at.gradient(i)), std::move(state), given(at.copy(i))});
  }
  return update;
}

}  // namespace

std::optional<WeightUpdate> weight_update_of(const Call& call) {
  const std::string& op = call.op().name();
  if (op == rules::Sgd::op) return take_update_apart<rules::Sgd>(call);
  if (op == rules::SgdMomentum::op) return take_update_apart<rules::SgdMomentum>(call);
  if (op == rules::Adam::op) return take_update_apart<rules::Adam>(call);
  return {};
}

}  // namespace kiln::detail
