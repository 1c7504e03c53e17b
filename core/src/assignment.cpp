// The assignments to a Tensor that do more than make a handle name another tensor.
#include "kiln/detail/tensor_access.h"
#include "kiln/kernel/require.h"

namespace kiln {

void Tensor::replace_parameter(std::shared_ptr<detail::TensorImpl> other) noexcept {
  const auto is_weight = [](const auto& tensor) { return tensor != nullptr && tensor->entry == nullptr; };
  if (is_weight(impl_)) slot_->is_frozen = !impl_->requires_grad;
  if (is_weight(other)) {
    if (const auto old = slot_->weight.lock()) old->left_slot = slot_->shared_from_this();
    if (other->left_slot.get() == slot_) other->left_slot.reset();
    slot_->weight = other;
    // One that is or was a parameter, as a tied weight is, stays as frozen as its owner left it.
    if (!other->is_parameter && !slot_->is_frozen && is_floating(other->dtype)) other->requires_grad = true;
    other->is_parameter = true;
    other->leave_base();
  }
  impl_ = std::move(other);
}

Tensor Tensor::absent_gradient() const {
  return detail::TensorAccess::wrap({nullptr, detail::AbsentGradient{impl_}, detail::Recycling<detail::TensorImpl>()});
}

}  // namespace kiln
