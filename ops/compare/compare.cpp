#include "compare/functors.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

std::vector<Sample> compare_samples() {
  std::vector<Sample> samples = elementwise_samples(2, -2, 2);
  samples.push_back({{tensor<double>({1, 2, 3}), tensor<double>({3, 2, 1})}});
  samples.push_back({{tensor<int64_t>({1, 2, 3}), tensor<int32_t>({2})}});
  return samples;
}

const Op& eq_op = define_elementwise<functors::Eq>({.name = "eq", .samples = compare_samples});
const Op& ne_op = define_elementwise<functors::Ne>({.name = "ne", .samples = compare_samples});
const Op& lt_op = define_elementwise<functors::Lt>({.name = "lt", .samples = compare_samples});
const Op& le_op = define_elementwise<functors::Le>({.name = "le", .samples = compare_samples});

void check_where(const Call& call) {
  require(call.input(0).dtype() == DType::boolean, "the condition must be bool, but is ", call.input(0).dtype());
}

TensorList where_backward(const Backward& b) {
  return {{},
          b.needs(1) ? where(b.input(0), b.grad(), 0) : Tensor(),
          b.needs(2) ? where(b.input(0), 0, b.grad()) : Tensor()};
}

std::vector<Sample> where_samples() {
  const auto values = [](const Shape& shape) { return randn(shape, {DType::f64}); };
  return {{{values({3, 4}) > 0, values({3, 4}), values({4})}},
          {{values({5}) > 0, values({}), {}}, Numbers{{0, 0, 1.5}}}};
}

const Op& where_op = define_elementwise<functors::Where>({
    .name = "where",
    .infer = check_where,
    .keeps = {keep_input(0)},
    .backward = where_backward,
    .samples = where_samples,
});

}  // namespace

Tensor eq(const Operand& x, const Operand& other) { return apply_elementwise(eq_op, {x, other}); }
Tensor ne(const Operand& x, const Operand& other) { return apply_elementwise(ne_op, {x, other}); }
Tensor lt(const Operand& x, const Operand& other) { return apply_elementwise(lt_op, {x, other}); }
Tensor le(const Operand& x, const Operand& other) { return apply_elementwise(le_op, {x, other}); }
Tensor gt(const Operand& x, const Operand& other) { return lt(other, x); }
Tensor ge(const Operand& x, const Operand& other) { return le(other, x); }

Tensor where(const Tensor& condition, const Operand& x, const Operand& other) {
  return apply_elementwise(where_op, {condition, x, other});
}

}  // namespace kiln
