#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kiln/kernel/op.h"

/// The plain numbers in a call of an elementwise op or of `fill`, as in `x * 0.5`. `compile` keeps them apart from the
/// call, so that one plan can serve for any values of them.
namespace kiln::detail {

/// Appends the call's numbers, and returns true, if its attributes are nothing but those.
bool take_numbers(const Call& call, std::vector<Scalar>& numbers);

/// The attributes of such a call again.
Attrs attrs_from_numbers(const Op& op, const TensorList& inputs, std::span<const Scalar> numbers);

/// The dtype of a tensor of rank 0 that gives the same result as a number does in this call.
DType dtype_for_number(const Call& call);

/// The number as such a tensor's element, in the low bytes.
uint64_t bits_of(Scalar number, DType dtype);

/// Runs an inferred call, with each defined tensor in place of its number.
void execute_with(Call& call, const TensorList& in_place_of_numbers);

}  // namespace kiln::detail
