#pragma once

#include <cstddef>

/// The places of the operands of the ops that passes take apart: the inputs, and after them any outputs that are told
/// apart. An op with one input or one output needs no name for it.
namespace kiln::detail::slot {

struct ReluGrad {
  static constexpr size_t y = 0, dy = 1;  // y is the relu's output
};
struct Dropout {
  static constexpr size_t x = 0, draw_base = 1;
};
struct Matmul {
  static constexpr size_t a = 0, b = 1;
};
/// `linear` and `conv2d`.
struct Layer {
  static constexpr size_t x = 0, weight = 1, bias = 2;
};
struct MaxPool {
  static constexpr size_t maxima = 0, positions = 1;  // outputs
};
struct MaxPoolGrad {
  static constexpr size_t dy = 0, positions = 1;
};
/// `batch_norm`, `group_norm` and their gradients. The forward `batch_norm` takes the running mean and variance.
struct ChannelNorm {
  static constexpr size_t x = 0, weight = 1, bias = 2, dy = 2, mean = 3, rstd = 4, variance = 4;
};
/// `layer_norm`, `rms_norm` and their gradients.
struct RowNorm {
  static constexpr size_t x = 0, weight = 1, bias = 2, dy = 2;
  static constexpr size_t dx = 0, dweight = 1, dbias = 2;  // outputs
};
struct SoftmaxGrad {
  static constexpr size_t y = 0, dy = 1;
};
struct CrossEntropy {
  static constexpr size_t logits = 0, target = 1, weight = 2;
  static constexpr size_t normalisers = 2;  // an output
};
struct CrossEntropyGrad {
  static constexpr size_t dy = 0, target = 1, weight = 2, logits = 3, totals = 4, normalisers = 5;
};
struct ClipNorm {
  static constexpr size_t norm = 0, first_gradient = 1;
};

}  // namespace kiln::detail::slot
