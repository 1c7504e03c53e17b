#pragma once

#include <vector>

#include "kiln/kernel/op.h"

namespace kiln {

/// What a backward rule knows of the forward call, and the gradients that have arrived for its outputs.
class Backward {
 public:
  /// The gradient of output `i`, in its shape and with any strides; zeros if none arrived.
  Tensor grad(size_t i = 0) const;
  /// Whether a gradient arrived for output `i`.
  bool has_grad(size_t i) const;
  /// Whether input `i`'s gradient is wanted. A rule may skip the others.
  bool needs(size_t i) const { return i < needed_.size() && needed_[i]; }

  /// Whether optional input `i` was given.
  bool has_input(size_t i) const;
  /// An input that the record `keeps`; undefined for an optional one that was not given.
  Tensor input(size_t i) const;
  /// An output that the record `keeps`.
  Tensor output(size_t i = 0) const;

  /// An input's shape, dtype and device, which are known whether it is kept or not.
  const Shape& input_shape(size_t i) const;
  DType input_dtype(size_t i) const;
  Device input_device(size_t i) const;

  /// The forward call's attributes: as their struct, or as they came, to pass on to another op.
  template <class T>
  const T& attrs() const {
    return raw_attrs().as<T>();
  }
  const Attrs& raw_attrs() const;

 private:
  friend class detail::TapeEntry;
  Backward(const std::shared_ptr<detail::TapeEntry>& entry, const TensorList& grads, const std::vector<bool>& needed)
      : entry_(entry), grads_(grads), needed_(needed) {}

  const std::shared_ptr<detail::TapeEntry>& entry_;
  const TensorList& grads_;
  const std::vector<bool>& needed_;
  mutable uint64_t grads_seen_ = 0, outputs_read_ = 0;  // a bit for each of the first 64 outputs
};

}  // namespace kiln
