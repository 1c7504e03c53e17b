#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"

namespace kiln::optim {

inline bool is_valid_option(double value) { return std::isfinite(value) && value >= 0; }

inline void check_option(const char* function, const char* name, double value) {
  require_in(function, is_valid_option(value), name, " must be finite and not negative, but is ", value);
}

template <class Group>
void require_parameters(const char* name, const std::vector<Group>& groups) {
  require_in(name, std::ranges::any_of(groups, [](const Group& group) { return !group.params.empty(); }),
             "got no parameters");
}

inline Tensor rates_like(const std::vector<double>& lrs, const TensorOptions& options) {
  return tensor(lrs, {std::ssize(lrs)}, options);
}

}  // namespace kiln::optim
