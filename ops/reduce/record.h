#pragma once

#include "kiln/kernel/backward.h"
#include "kiln/ops/reduce.h"
#include "reduce/plan.h"

/// What the records of the reductions, and the functions that call them, share.
namespace kiln::detail {

/// An error in `function`'s name if a dimension is out of range or appears twice.
ReduceAttrs reduce_attrs(std::string_view function, const Tensor& x, const Dims& dims, bool keepdim);

/// Runs a reduction's op. The engine has no kernels for i32, which is converted to i64.
Tensor reduce(const Op& op, const Tensor& x, const ReduceAttrs& attrs);
Tensor reduce(const Op& op, const Tensor& x, const Dims& dims, const ReduceOptions& options);

Shape reduced_shape(const Shape& shape, const ReduceAttrs& attrs);
/// How many elements go into each output.
int64_t reduced_length(const Shape& shape, const ReduceAttrs& attrs);
void add_reduced_output(Call& call, DType dtype);
/// For an op that takes only floats, and keeps their dtype.
void infer_floating_reduction(Call& call);

/// A tensor of the output's shape, as a view that broadcasts to the input.
Tensor lined_up(const Backward& b, const Tensor& result);

Cost reduction_cost(const Call& call);

/// The values are distinct positive integers, which no dtype rounds into a tie.
Sample reduction_sample(const Shape& shape, uint32_t reduced, uint32_t dropped);
std::vector<Sample> reduction_samples();

}  // namespace kiln::detail
