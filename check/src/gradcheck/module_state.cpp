#include "module_state.h"

#include <algorithm>

#include "kiln/detail/module_slots.h"
#include "kiln/detail/tensor_access.h"

namespace kiln::detail::gradients {

ModuleState::ModuleState(const nn::Module* module) {
  if (module == nullptr) return;
  parameters_ = module->named_parameters();
  tensors_ = module->parameters();
  std::vector<Tensor*> slots;
  ModuleSlots::collect(*module, slots);
  for (Tensor* slot : slots) {
    slots_.emplace_back(slot, *slot);
    const auto is_listed = [&](const Tensor& listed) { return listed.is_same(*slot); };
    if (slot->defined() && std::ranges::none_of(tensors_, is_listed)) tensors_.push_back(*slot);
  }
  for (const Tensor& tensor : tensors_) own_contents_.push_back(tensor.detach());
}

TensorList ModuleState::copies(std::optional<DType> dtype) const {
  TensorList list;
  for (const Tensor& own : own_contents_)
    list.push_back(own.to(dtype && is_floating(own.dtype()) ? *dtype : own.dtype()).clone());
  return list;
}

ModuleState::Substitute::Substitute(const ModuleState& state, std::span<const Tensor> contents) : state_(state) {
  for (size_t i = 0; i < contents.size(); ++i) replace_contents(state.tensors_[i], contents[i]);
}

ModuleState::Substitute::~Substitute() {
  for (size_t i = 0; i < state_.tensors_.size(); ++i) replace_contents(state_.tensors_[i], state_.own_contents_[i]);
  for (const auto& [slot, tensor] : state_.slots_) *slot = tensor;
}

}  // namespace kiln::detail::gradients
