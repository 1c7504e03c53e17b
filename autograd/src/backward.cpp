// What a backward rule may ask of its entry.
#include "kiln/kernel/backward.h"

#include "attach.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/grad_mode.h"

namespace kiln {

bool Backward::has_grad(size_t i) const {
  grads_seen_ |= detail::TapeEntry::output_bit(i);
  return i < grads_.size() && grads_[i].defined();
}

Tensor Backward::grad(size_t i) const {
  if (has_grad(i)) return grads_[i];
  const auto& output = entry_->output_info(i);
  return empty(output.shape, {output.dtype, output.device}).fill_(0);
}

bool Backward::has_input(size_t i) const { return entry_->has_input(i); }

Tensor Backward::input(size_t i) const { return has_input(i) ? entry_->kept(false, i) : Tensor(); }

Tensor Backward::output(size_t i) const {
  const Tensor& kept = entry_->kept(true, i);
  outputs_read_ |= detail::TapeEntry::output_bit(i);
  if (!is_grad_enabled()) return kept;
  Tensor tracked = kept.detach();
  detail::attach(tracked, entry_, i);
  return tracked;
}

const Shape& Backward::input_shape(size_t i) const { return entry_->input_info(i).shape; }

DType Backward::input_dtype(size_t i) const { return entry_->input_info(i).dtype; }

Device Backward::input_device(size_t i) const { return entry_->input_info(i).device; }

const Attrs& Backward::raw_attrs() const { return entry_->attrs_; }

}  // namespace kiln
