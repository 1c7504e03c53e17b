#pragma once

#include <cstdint>

#include "kiln/kernel/op.h"

// What kernels that serve all three convolution ops have in common.
namespace kiln::detail {

enum class ConvPass : uint8_t { forward, input_grad, weight_grad };

/// The three tensors of a convolution, or their gradients, whichever of them the pass writes.
struct ConvOperands {
  const Tensor& x;
  const Tensor& weight;
  const Tensor& y;
};

inline ConvOperands operands_of(const Call& call, ConvPass pass) {
  if (pass == ConvPass::forward) return {call.input(0), call.input(1), call.output()};
  if (pass == ConvPass::input_grad) return {call.output(), call.input(1), call.input(0)};
  return {call.input(0), call.output(), call.input(1)};
}

/// Adds `kernel_for(pass)` to each of the three ops.
inline bool add_conv_kernels(Kernel (*kernel_for)(ConvPass)) {
  add_kernel("conv2d", kernel_for(ConvPass::forward));
  add_kernel("conv2d_input_grad", kernel_for(ConvPass::input_grad));
  add_kernel("conv2d_weight_grad", kernel_for(ConvPass::weight_grad));
  return true;
}

}  // namespace kiln::detail
