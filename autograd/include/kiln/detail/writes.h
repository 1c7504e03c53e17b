#pragma once

#include <functional>
#include <string_view>

#include "kiln/kernel/backward.h"

/// How the tape records a write in place.
namespace kiln::detail {

/// Whether a write to `target` has to go through `record_write`. `source` is undefined for a number.
bool is_recorded_write(const Tensor& target, const Tensor& source);

/// What a write puts into its target.
struct NewElements {
  /// It has the target's shape, and the gradient goes to it. Its values are not read. Undefined for a number.
  Tensor value = {};
  bool depend_on_old = false;
};

/// Runs `write` with gradients off, and records it. What cannot be recorded is an error before anything is written.
void record_write(std::string_view function, const Tensor& target, const NewElements& elements,
                  const std::function<void()>& write);

/// Records `result` as computed from `inputs`, with the `keeps` and the `backward` of `rules`.
void record_with_rules(const Op& op, TensorList inputs, const Tensor& result, OpRecord rules);

}  // namespace kiln::detail
