#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kiln/io/batches.h"

namespace kiln::detail {

inline bool pads(const io::BatchOptions& options) { return !options.buckets.empty() || !options.pad_values.empty(); }

/// Stacks the first tensors of all the samples, then the second ones, and so on, with the options' padding. Errors
/// name a sample by `describe`, which takes its place in the list.
TensorList collate(const std::vector<TensorList>& samples, const io::BatchOptions& options,
                   const std::function<std::string(size_t)>& describe);

}  // namespace kiln::detail
