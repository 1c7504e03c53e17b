#pragma once

#include <vector>

#include "kiln/kernel/op.h"

namespace lesson {

/// x + sin²(alpha x) / alpha, for x [rows, columns] and a nonzero alpha for each column.
kiln::Tensor snake(const kiln::Tensor& x, const kiln::Tensor& alpha);

/// The same from kiln's ops, which the tape differentiates by itself.
kiln::Tensor snake_in_ops(const kiln::Tensor& x, const kiln::Tensor& alpha);

/// Checks the rule, trains with the op, and prints the step's plan and its profile. It throws if anything is wrong.
void use_snake(kiln::Device device);

// The exercise's op has the same shapes.

/// For an op from (x, a value for each column) to y, or for its gradient, from those and dy to a gradient for each.
void infer_by_column(kiln::Call& call);
/// A call of such an op, or with `with_dy` of its gradient.
kiln::Sample sample_by_column(int64_t rows, int64_t columns, kiln::DType dtype, bool with_dy);
/// The calls that checks try.
std::vector<kiln::Sample> samples_by_column(bool with_dy);

}  // namespace lesson
