#include "fixed_step.h"

#include <algorithm>

#include "kiln/detail/grad_hooks.h"
#include "kiln/detail/recycling.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {

std::vector<ArgumentSignature> ArgumentSignature::of(const TensorList& arguments) {
  std::vector<ArgumentSignature> all(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Tensor& argument = arguments[i];
    if (!argument.defined()) continue;
    const auto first = std::ranges::find_if(arguments, [&](const Tensor& other) { return other.is_same(argument); });
    all[i] = {true,
              impl_of(argument),
              argument.requires_grad(),
              argument.is_leaf(),
              static_cast<size_t>(first - arguments.begin()),
              hook_ids(impl_of(argument))};
    all[i].layout.offset = 0;
  }
  return all;
}

bool FixedStep::fits(const std::vector<ArgumentSignature>& signature, const TensorList& arguments) const {
  const auto is_as_traced = [&](const GradientUse& use) {
    if (!use.is_read) return true;
    const TensorImpl* const gradient = impl_of(use.leaf_in(arguments)).grad.get();
    return gradient == nullptr ? !use.before : use.before && use.before->strides == gradient->strides;
  };
  return signature == signature_ && std::ranges::all_of(gradients_, is_as_traced) && !is_dead() &&
         std::ranges::all_of(guards_, [](const auto& holds) { return holds(); });
}

bool FixedStep::is_dead() const {
  return std::ranges::any_of(sources_, [](const Source& source) {
    return source.argument < 0 && source.gradient < 0 && source.captured.expired();
  });
}

Binding FixedStep::bind(const TensorList& arguments) const {
  Binding binding;
  binding.inputs.reserve(sources_.size());
  for (const Source& source : sources_) {
    const TensorImpl* const tensor = source.argument >= 0 ? &impl_of(arguments[source.argument])
                                     : source.gradient >= 0
                                         ? impl_of(gradients_[source.gradient].leaf_in(arguments)).grad.get()
                                         : nullptr;
    Input& input = binding.inputs.emplace_back();
    input.storage = tensor != nullptr ? tensor->storage : source.captured.lock();
    require_in("compile", input.storage->has_memory(),
               "a tensor has no values: it was made in a compiled step that failed");
    input.begin = source.begin + (tensor != nullptr ? tensor->offset * size_of(tensor->dtype) : 0);
    input.bytes = source.bytes;
    input.version = input.storage->version();
    input.is_written = source.is_written;
  }
  // The plan works on copies of the arguments, so a write through one name would not show through another.
  for (size_t i = 0; i < sources_.size(); ++i) {
    if (sources_[i].argument < 0) continue;
    const Input& input = binding.inputs[i];
    const auto clashes = [&](const Input& other) { return &other != &input && clash(input, other); };
    const auto is_kept = [&](const Output& output) { return output.kept == input.storage; };
    require_in("compile", std::ranges::none_of(binding.inputs, clashes) && std::ranges::none_of(outputs_, is_kept),
               "argument ", sources_[i].argument,
               " shares its memory with another tensor of a fixed step, and one of them is written. Pass a clone");
  }
  for (const GradientUse& use : gradients_) {
    const auto is_twin = [&](const GradientUse& other) { return other.leaf.is_same(arguments[use.argument]); };
    require_in("compile", use.argument < 0 || std::ranges::none_of(gradients_, is_twin), "argument ", use.argument,
               " gets a gradient in a fixed step that also captures it. Use it in one way only");
  }
  binding.outputs.reserve(outputs_.size());
  for (const auto& [device, bytes, kept] : outputs_)
    binding.outputs.push_back(kept != nullptr ? kept
                                              : std::allocate_shared<Storage>(Recycling<Storage>(), device, bytes));
  return binding;
}

void FixedStep::begin(const Binding& binding, const TensorList& arguments) const {
  for (const GradientUse& use : gradients_) {
    if (use.is_replaced && !use.is_read) impl_of(use.leaf_in(arguments)).grad.reset();
  }
  for (const Input& input : binding.inputs) {
    if (input.is_written) input.storage->raise_version();
  }
  for (const Output& output : outputs_) {
    if (output.kept != nullptr) output.kept->raise_version();
  }
}

TensorList FixedStep::end(const Binding& binding, const TensorList& arguments) const {
  const auto tensor_of = [&](const Product& product) {
    return product.output < 0 ? Tensor() : make_tensor(product.layout, binding.outputs[product.output]);
  };
  for (const GradientUse& use : gradients_) {
    if (use.is_replaced) impl_of(use.leaf_in(arguments)).grad = TensorAccess::handle(tensor_of(use.after));
  }
  TensorList results;
  results.reserve(results_.size());
  for (const Product& result : results_) results.push_back(tensor_of(result));
  return results;
}

}  // namespace kiln::detail
