#pragma once

#include <vector>

#include "loss_survey.h"

/// A rank's loss counts by its share of the rows, but a weighted mean must count by its share of the divisor. So the
/// ranks sum their divisors, and a hook multiplies the mean's gradient by the one share over the other.
namespace kiln::detail {

/// Sets that factor for each of `means`, which are the same ones on all ranks. Their hooks act only while `is_on`.
void set_factors(const std::vector<WeightedMean>& means, double share_of_rows, const bool& is_on);

/// The factor of a tensor that is such a mean, if it has been set.
Tensor factor_of(const Tensor& mean);

}  // namespace kiln::detail
