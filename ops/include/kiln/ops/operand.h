#pragma once

#include <type_traits>
#include <utility>

#include "kiln/tensor.h"

namespace kiln {

/// An argument of an elementwise function: a tensor or a plain number.
class Operand {
 public:
  Operand(Tensor tensor) : tensor_(std::move(tensor)), is_tensor_(true) {}
  Operand(Scalar number) : number_(number) {}
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  Operand(T number) : number_(number) {}

  /// Which it is, and its value as that.
  bool is_tensor() const { return is_tensor_; }
  const Tensor& tensor() const { return tensor_; }
  Scalar number() const { return number_; }

 private:
  Tensor tensor_;
  Scalar number_;
  bool is_tensor_ = false;
};

}  // namespace kiln
