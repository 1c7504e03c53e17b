#pragma once

#include <gtest/gtest.h>
#include <kiln/kiln.h>

#include <cmath>
#include <vector>

namespace v1 {

/// Whether the elements are these, to a tolerance that allows for any order of f32 sums.
inline ::testing::AssertionResult holds(const kiln::Tensor& tensor, const std::vector<double>& wanted,
                                        double tolerance = 1e-5) {
  const std::vector<double> values = tensor.to_vector<double>();
  bool same = values.size() == wanted.size();
  for (size_t i = 0; same && i < values.size(); ++i)
    same = std::abs(values[i] - wanted[i]) <= tolerance * (1 + std::abs(wanted[i]));
  return ::testing::AssertionResult(same) << "the elements are " << ::testing::PrintToString(values);
}

}  // namespace v1
