#include "arithmetic/functors.h"
#include "elementwise/functor_call.h"
#include "elementwise/widened.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/detail/writes.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

std::vector<Sample> binary_samples() { return elementwise_samples(2, 0.5, 2); }

void refuse_bool(const Call& call) {
  require(detail::common_dtype(call) != DType::boolean, "does not take bool tensors: use ne or eq, or cast them");
}

const Op& add_op = define_elementwise<functors::Add>({
    .name = "add",
    .backward = [](const Backward& b) -> TensorList {
      return {b.grad(), b.grad()};
    },
    .samples = binary_samples,
});

const Op& sub_op = define_elementwise<functors::Sub>({
    .name = "sub",
    .infer = refuse_bool,
    .backward = [](const Backward& b) -> TensorList {
      return {b.grad(), b.needs(1) ? -b.grad() : Tensor()};
    },
    .samples = binary_samples,
});

TensorList mul_backward(const Backward& b) {
  return {b.needs(0) ? b.grad() * operand(b, 1) : Tensor(), b.needs(1) ? b.grad() * operand(b, 0) : Tensor()};
}

const Op& mul_op = define_elementwise<functors::Mul>({
    .name = "mul",
    .keeps = {keep_input(1, 0), keep_input(0, 1)},
    .backward = mul_backward,
    .samples = binary_samples,
});

TensorList div_backward(const Backward& b) {
  if (!b.needs(1)) return {b.grad() / operand(b, 1), {}};
  const Tensor divisor = widened(b.input(1)), scaled = widened(b.grad()) / divisor;
  return {scaled, -scaled * (widened(operand(b, 0)) / divisor)};
}

const Op& div_op = define_elementwise<functors::Div>({
    .name = "div",
    .keeps = {keep_input(1), keep_input(0, 1)},
    .backward = div_backward,
    .samples = binary_samples,
});

const Op& neg_op = define_elementwise<functors::Neg>({
    .name = "neg",
    .infer = refuse_bool,
    .backward = [](const Backward& b) -> TensorList { return {-b.grad()}; },
    .samples = [] { return elementwise_samples(1, -2, 2); },
});

/// a = op(a, b), in a's shape and dtype.
void write_result(const Op& op, const Tensor& a, const Operand& b) {
  const bool is_plain = !b.is_tensor() || b.tensor().dtype() == a.dtype();
  if (is_floating(a.dtype()) && is_plain) return op.into(a, {a, b.tensor()}, Numbers{{0, b.number()}});
  const Tensor result = apply_elementwise(op, {a, b});
  const bool fits = is_floating(a.dtype()) ||
                    (!is_floating(result.dtype()) && (a.dtype() != DType::boolean || result.dtype() == a.dtype()));
  require_in(op.name(), fits && result.shape() == a.shape(), "the result is ", result.dtype(), ' ', result.shape(),
             " but the tensor to write is ", a.dtype(), ' ', a.shape());
  a.copy_(result);
}

/// The tape gets the call that would make a new tensor, which is inferred but not run.
void update(const Op& op, const Tensor& a, const Operand& b) {
  if (!detail::is_recorded_write(a, b.tensor())) return write_result(op, a, b);
  const bool keeps_a = !op.record().keeps.empty() && b.is_tensor() && b.tensor().requires_grad();
  const Call call = detail::CallAccess::infer(op, {keeps_a ? a.clone() : a, b.tensor()}, Numbers{{0, b.number()}});
  detail::TapeEntry::record(call);
  detail::record_write(op.name(), a, {call.output(), true}, [&] { write_result(op, a, b); });
}

}  // namespace

Tensor add(const Operand& x, const Operand& other) { return detail::apply_binary(add_op, x, other); }
Tensor sub(const Operand& x, const Operand& other) { return detail::apply_binary(sub_op, x, other); }
Tensor mul(const Operand& x, const Operand& other) { return detail::apply_binary(mul_op, x, other); }
Tensor div(const Operand& x, const Operand& other) { return detail::apply_binary(div_op, x, other); }
Tensor neg(const Tensor& x) { return neg_op({x}); }

void operator+=(const Tensor& a, const Operand& b) { update(add_op, a, b); }
void operator-=(const Tensor& a, const Operand& b) { update(sub_op, a, b); }
void operator*=(const Tensor& a, const Operand& b) { update(mul_op, a, b); }
void operator/=(const Tensor& a, const Operand& b) { update(div_op, a, b); }

}  // namespace kiln
