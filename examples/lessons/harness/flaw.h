// For a lesson's finale: shows, by a measurement, the one respect in which some steps are wrong on purpose.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kiln/tensor.h"

namespace lesson {

/// Something to measure with each of an op's steps in turn.
struct Flaw {
  std::string title;
  std::string op;
  std::vector<std::string> columns;
  /// Calls the op, and gives the value for this column.
  std::function<double(size_t column)> measure;
  /// The largest value that is right.
  double limit;
  /// The names of the steps that exceed the limit in some column, and of those that never do.
  std::vector<std::string> flawed, sound;
};

/// Prints a row for each step, and one for kiln's own kernel. It throws if one is not as flawed or sound as it is
/// listed.
void show(const Flaw& flaw);

/// The largest difference between two tensors' elements, or NaN if there is one. `exact` is f64, on the CPU.
double largest_error(const kiln::Tensor& actual, const kiln::Tensor& exact);

}  // namespace lesson
