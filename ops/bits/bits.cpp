#include "bits/functors.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

void require_bits(const Call& call) {
  require(!is_floating(detail::common_dtype(call)), "needs integers or bools but got ", detail::common_dtype(call));
}

std::vector<Sample> bit_samples() {
  return {{{randint(-99, 99, {3, 7}), randint(-1, 66, {7})}},
          {{tensor<uint8_t>({0, 5, 255}), {}}, Numbers{{0, 3}}},
          {{tensor<bool>({false, true}, {2, 1}), tensor<bool>({false, true})}}};
}

template <class Functor>
const Op& define_bitwise(const char* name) {
  return define_elementwise<Functor>({.name = name, .infer = require_bits, .samples = bit_samples});
}

const Op& and_op = define_bitwise<functors::BitwiseAnd>("bitwise_and");
const Op& or_op = define_bitwise<functors::BitwiseOr>("bitwise_or");
const Op& xor_op = define_bitwise<functors::BitwiseXor>("bitwise_xor");
const Op& left_shift_op = define_bitwise<functors::BitwiseLeftShift>("bitwise_left_shift");
const Op& right_shift_op = define_bitwise<functors::BitwiseRightShift>("bitwise_right_shift");

}  // namespace

Tensor bitwise_and(const Operand& x, const Operand& other) { return apply_elementwise(and_op, {x, other}); }
Tensor bitwise_or(const Operand& x, const Operand& other) { return apply_elementwise(or_op, {x, other}); }
Tensor bitwise_xor(const Operand& x, const Operand& other) { return apply_elementwise(xor_op, {x, other}); }

Tensor bitwise_not(const Tensor& x) {
  require_in("bitwise_not", !is_floating(x.dtype()), "needs integers or bools but got ", x.dtype());
  return x.dtype() == DType::boolean ? x ^ true : x ^ -1;
}

Tensor bitwise_left_shift(const Operand& x, const Operand& other) {
  return apply_elementwise(left_shift_op, {x, other});
}

Tensor bitwise_right_shift(const Operand& x, const Operand& other) {
  return apply_elementwise(right_shift_op, {x, other});
}

}  // namespace kiln
