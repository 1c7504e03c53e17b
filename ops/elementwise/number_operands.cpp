#include "kiln/detail/number_operands.h"

#include <algorithm>
#include <cstring>

#include "copy/fill.h"
#include "kiln/detail/dispatch.h"
#include "kiln/kernel/elementwise.h"

namespace kiln::detail {
namespace {

bool is_fill(const Op& op) {
  static const Op& fill = find_op("fill");
  return &op == &fill;
}

}  // namespace

bool take_numbers(const Call& call, std::vector<Scalar>& numbers) {
  if (is_fill(call.op())) {
    numbers.push_back(call.attrs<FillAttrs>().value);
    return true;
  }
  const std::type_info* const type = CallAccess::take_apart(CallAccess::attrs(call)).first;
  if (!call.op().record().elementwise || type == nullptr || *type != typeid(Numbers)) return false;
  if (functor_of(call.op()) == nullptr) return false;
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    if (!call.has_input(i)) numbers.push_back(call.attrs<Numbers>().values[i]);
  }
  return true;
}

Attrs attrs_from_numbers(const Op& op, const TensorList& inputs, std::span<const Scalar> numbers) {
  if (is_fill(op)) return FillAttrs{numbers[0]};
  Numbers all;
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined()) all.values[i] = numbers[next++];
  }
  return all;
}

DType dtype_for_number(const Call& call) {
  if (is_fill(call.op())) return call.input(0).dtype();
  const Domain domain = functor_of(call.op())->domain;
  const DType operands = operand_dtype(call, domain);
  return domain == Domain::predicate && is_floating(operands) ? operands : compute_dtype(operands);  // see `numbers_of`
}

uint64_t bits_of(Scalar number, DType dtype) {
  uint64_t bits = 0;
  with_dtype(dtype, [&]<class T>() {
    const T element = number.as<T>();
    std::memcpy(&bits, &element, sizeof(T));
  });
  return bits;
}

void execute_with(Call& call, const TensorList& in_place_of_numbers) {
  if (is_fill(call.op()) && in_place_of_numbers[0].defined()) {
    call.input(0).copy_(in_place_of_numbers[0]);
    return;
  }
  auto next = in_place_of_numbers.begin();
  for (Tensor& input : CallAccess::inputs(call)) {
    if (!input.defined()) input = *next++;
  }
  CallAccess::execute(call);
}

}  // namespace kiln::detail
