#include "kiln/kernel/custom_gradient.h"

#include <algorithm>

#include "kiln/detail/dispatch.h"
#include "kiln/detail/registry.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/grad_mode.h"
#include "user_code.h"

namespace kiln {
namespace {

/// Grad mode stays as it is, while the inputs are detached. So nothing is recorded, unless the function uses a tracked
/// tensor from elsewhere, whose gradient would be lost.
TensorList run_forward(const CustomGradient& function, const TensorList& inputs) {
  TensorList detached;
  std::vector<uint64_t> versions;
  for (const Tensor& input : inputs) {
    detached.push_back(input.defined() ? input.detach() : input);
    versions.push_back(input.defined() ? detail::storage_of(input).version() : 0);
  }
  const std::string& name = function.name;
  TensorList outputs = detail::run_user_code(name, "forward function", [&] { return function.forward(detached); });
  for (size_t i = 0; i < inputs.size(); ++i) {
    require_in(name, !inputs[i].defined() || detail::storage_of(inputs[i]).version() == versions[i],
               "its forward function wrote into input ", i);
  }
  require_in(name, !outputs.empty(), "its forward function gave no output");
  for (size_t i = 0; i < outputs.size(); ++i) {
    require_in(name, outputs[i].defined(), "its forward function left output ", i, " undefined");
    require_in(name, !outputs[i].requires_grad() || !is_grad_enabled(), "output ", i,
               " depends on a tensor that requires a gradient and is not among its inputs. Pass it in, or detach it");
    outputs[i] = outputs[i].detach();  // a handle that nothing else holds, so the rule cannot own its own entry
    const auto shares_memory = [&](const Tensor& input) {
      return input.defined() && &detail::storage_of(input) == &detail::storage_of(outputs[i]);
    };
    if (const auto input = std::ranges::find_if(inputs, shares_memory); input != inputs.end())
      detail::link_view(outputs[i], *input, true);
  }
  return outputs;
}

}  // namespace

TensorList CustomGradient::call(const TensorList& inputs) const {
  require_in("CustomGradient", !name.empty(), "needs a name");
  require_in(name, forward != nullptr && backward != nullptr, "needs both a `forward` and a `backward` function");
  TensorList outputs = run_forward(*this, inputs);
  const auto is_tracked = [](const Tensor& input) { return input.defined() && input.requires_grad(); };
  if (is_grad_enabled() && std::any_of(inputs.begin(), inputs.end(), is_tracked)) {
    const Op& op = detail::unregistered_op(name);
    const auto record = [&] {
      detail::TapeEntry::record_as(
          detail::CallAccess::finished(op, inputs, outputs),
          std::make_shared<OpRecord>(OpRecord{.name = {}, .keeps = keeps, .backward = backward}));
      return outputs;
    };
    return detail::run_user_code(name, "call", record);
  }
  return outputs;
}

Tensor CustomGradient::operator()(const TensorList& inputs) const {
  TensorList outputs = call(inputs);
  require_in(name, outputs.size() == 1, "has ", outputs.size(), " outputs, not one: use CustomGradient::call");
  return std::move(outputs[0]);
}

}  // namespace kiln
