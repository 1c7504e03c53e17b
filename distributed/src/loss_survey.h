#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "kiln/detail/tape_entry.h"

namespace kiln::detail {

/// The name on the tape of `DataParallel::sum`.
inline constexpr const char* whole_batch_sum = "DataParallel::sum";

/// A sum divided by a number that depends on the data: a cross-entropy's mean, or `sum(x * mask) / sum(mask)`.
struct WeightedMean {
  std::shared_ptr<TapeEntry> entry;

  /// Undefined once a backward pass has freed it.
  Tensor divisor() const;
  /// The number of a cross-entropy's targets; else 0.
  int64_t targets() const;
};

/// What the tape says of a loss, as far as that matters to sharing its batch among ranks.
struct LossSurvey {
  std::vector<WeightedMean> means;  // in the order in which they were computed
  TensorList leaves;                // each once, in the order of first use
  /// Whether the loss holds a sum over the batch's rows that nothing has divided by their number.
  bool sums_rows = false;
};

/// `rows` is the number of rows that this rank has of the batch; 0 if it is not known.
LossSurvey survey(const Tensor& loss, int64_t rows);

/// The value as a weighted mean, if it is one.
std::optional<WeightedMean> as_weighted_mean(const Tensor& value);

}  // namespace kiln::detail
