#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "kiln/detail/tape_entry.h"

namespace kiln::detail::gradients {

/// A tape entry, with copies of the values that went into its call and came out.
struct TapedCall {
  std::shared_ptr<TapeEntry> entry;
  TensorList inputs, outputs;  // an input that the call writes, such as a running mean, is left out
  std::vector<bool> is_used;   // for each output: whether the function's results depend on it
  const Op* in_rule_of;        // the op whose backward rule made the call, or null
  bool knows_module;           // false where a C++ module of the user's own, which does not say its name, may have run

  bool matters() const { return std::ranges::count(is_used, true) > 0; }
};

/// Runs the function, and gives the calls that it recorded, in order.
std::vector<TapedCall> taped_run(const std::function<TensorList()>& function);

}  // namespace kiln::detail::gradients
