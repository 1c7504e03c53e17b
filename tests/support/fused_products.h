#pragma once

#include "support/support.h"

namespace kiln::test {

/// Products of a and b with the usual epilogues, from a compiled step.
struct FusedProducts {
  Tensor rectified;  // relu(a b + bias)
  Tensor scaled;     // a b * y
  Tensor product, row_sums;

  FusedProducts(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& y) {
    const TensorList results = compile([&] {
      return TensorList{relu(linear(a, b.transpose(0, 1), bias)), matmul(a, b) * y, matmul(a, b), sum(a, 1)};
    })();
    rectified = results[0];
    scaled = results[1];
    product = results[2];
    row_sums = results[3];
  }
};

}  // namespace kiln::test
