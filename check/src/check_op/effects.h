#pragma once

#include <optional>
#include <string>

#include "kiln/kernel/op.h"

/// What a call leaves behind, and how two such results are compared.
namespace kiln::op_check {

/// Contiguous CPU tensors. Where one is undefined, nothing is known or wanted.
struct Effects {
  TensorList outputs = {};
  TensorList inputs = {};  // those that the call writes
};

/// Fetches the outputs, and the inputs that `call` declares it writes.
Effects effects_of(const Call& call, const TensorList& outputs, const TensorList& inputs);

/// A floating value may be off by a few roundings of the coarser of `dtype` and its own, relative to its size plus 1.
struct Tolerance {
  DType dtype = DType::f64;
  double scale = 1;
  /// Whether the tensor's largest value counts in place of that 1, for results in which large terms cancel.
  bool by_largest = false;
};

/// The one with fewer digits.
constexpr DType coarser(DType a, DType b) { return a > b ? a : b; }

/// "is 3 at [0, 1] but should be 4 (2 of 6 elements differ)", or nothing. NaN agrees only with NaN.
std::optional<std::string> difference(const Tensor& actual, const Tensor& wanted, const Tolerance& tolerance);
/// The same for the first tensor that differs, with its name in front.
std::optional<std::string> difference(const Effects& actual, const Effects& wanted, const Tolerance& tolerance);

/// "output 0 at [0, 1] is 3, then 4" for the first element whose bits differ between two runs, or nothing.
std::optional<std::string> change_between(const Effects& first, const Effects& second);

/// Such as "f32 [3, 7], none, i64 [3]".
std::string describe(const TensorList& inputs);

}  // namespace kiln::op_check
