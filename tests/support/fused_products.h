#pragma once

#include "support/support.h"

namespace kiln::test {

/// Products of a and b with the usual epilogues, each from a compiled step of its own, so that they are not merged.
struct FusedProducts {
  Tensor rectified;  // relu(a b + bias)
  Tensor scaled;     // a b * y
  Tensor product, row_sums;

  FusedProducts(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& y) {
    rectified = compile([&] { return relu(linear(a, b.transpose(0, 1), bias)); })();
    scaled = compile([&] { return matmul(a, b) * y; })();
    const TensorList both = compile([&] { return TensorList{matmul(a, b), sum(a, 1)}; })();
    product = both[0];
    row_sums = both[1];
  }
};

}  // namespace kiln::test
