#include "reduce/record.h"

#include "kiln/kernel.h"

namespace kiln::detail {

ReduceAttrs reduce_attrs(std::string_view function, const Tensor& x, const Dims& dims, bool keepdim) {
  uint32_t reduced = dims.empty() ? (1U << x.rank()) - 1 : 0;
  for (const int64_t given : dims) {
    const int dim = wrap_dim(function, given, x.rank());
    require_in(function, !has_dim(reduced, dim), "dimension ", dim, " appears twice in ", dims);
    reduced |= 1U << dim;
  }
  return {reduced, keepdim ? 0 : reduced};
}

Tensor reduce(const Op& op, const Tensor& x, const ReduceAttrs& attrs) {
  return op({x.dtype() == DType::i32 ? x.to(DType::i64) : x}, attrs);
}

Tensor reduce(const Op& op, const Tensor& x, const Dims& dims, const ReduceOptions& options) {
  return reduce(op, x, reduce_attrs(op.name(), x, dims, options.keepdim));
}

Shape reduced_shape(const Shape& shape, const ReduceAttrs& attrs) {
  Shape result;
  for (int dim = 0; dim < shape.rank(); ++dim) {
    if (!has_dim(attrs.dropped, dim)) result.push_back(has_dim(attrs.reduced, dim) ? 1 : shape[dim]);
  }
  return result;
}

int64_t reduced_length(const Shape& shape, const ReduceAttrs& attrs) {
  int64_t length = 1;
  for (int dim = 0; dim < shape.rank(); ++dim) length *= has_dim(attrs.reduced, dim) ? shape[dim] : 1;
  return length;
}

void add_reduced_output(Call& call, DType dtype) {
  require(call.input(0).dtype() != DType::i32, "has no kernel for i32: convert it to i64");
  call.add_output(reduced_shape(call.input(0).shape(), call.attrs<ReduceAttrs>()), dtype);
}

void infer_floating_reduction(Call& call) {
  const DType dtype = call.input(0).dtype();
  require(is_floating(dtype), "needs a floating dtype but got ", dtype, "; convert it with to(DType::f32)");
  add_reduced_output(call, dtype);
}

Tensor lined_up(const Backward& b, const Tensor& result) {
  const auto& attrs = b.attrs<ReduceAttrs>();
  const bool only_leading_dropped = (attrs.dropped & (attrs.dropped + 1)) == 0;
  return only_leading_dropped ? result : result.reshape(reduced_shape(b.input_shape(0), {.reduced = attrs.reduced}));
}

Cost reduction_cost(const Call& call) {
  return {static_cast<double>(call.input(0).nbytes() + call.output().nbytes()),
          static_cast<double>(call.input(0).numel())};
}

Sample reduction_sample(const Shape& shape, uint32_t reduced, uint32_t dropped) {
  return {{randperm(shape.numel(), {.dtype = DType::f64}).view(shape) + 1}, ReduceAttrs{reduced, dropped}};
}

std::vector<Sample> reduction_samples() {
  const auto sample = reduction_sample;
  return {sample({3, 11}, 0b11, 0b11),     sample({2, 8}, 0b10, 0b00), sample({3, 8}, 0b01, 0b01),
          sample({2, 3, 3}, 0b010, 0b010), sample({}, 0, 0),           sample({0, 3}, 0b10, 0b10),
          sample({2, 3, 2}, 0b101, 0b001)};
}

}  // namespace kiln::detail
