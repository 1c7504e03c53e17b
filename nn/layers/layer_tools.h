#pragma once

#include <string>

#include "kiln/kernel/require.h"
#include "kiln/nn/module.h"
#include "kiln/ops/window.h"

namespace kiln::detail {

/// Uniform within 1 / sqrt(fan-in), where the fan-in is the size of one entry along the first dimension of `weight`.
Tensor initial_values(const Shape& shape, const Shape& weight);

inline Tensor initial_weight(const Shape& shape) { return initial_values(shape, shape); }

inline Tensor initial_bias(int64_t size, const Tensor& weight, bool wanted) {
  return wanted ? initial_values({size}, weight.shape()) : Tensor();
}

/// One number where both are equal.
std::string as_text(Size2d size);
std::string as_text(Padding padding);
inline std::string as_text(bool value) { return value ? "true" : "false"; }
inline std::string as_text(int64_t value) { return std::to_string(value); }
inline std::string as_text(double value) { return concat(value); }

template <class T>
std::string as_text(const PerAxis<T>& numbers) {
  std::string text;
  for (const T number : numbers.values) text += (text.empty() ? "" : ", ") + as_text(number);
  return numbers.values.size() == 1 ? text : '[' + text + ']';
}
inline std::string as_text(const Padding3d& padding) { return padding.is_same ? "same" : as_text(padding.size); }

/// ", name=value" for a summary, or nothing where the value is the default.
template <class T>
std::string option(const char* name, const T& value, const std::type_identity_t<T>& by_default) {
  return as_text(value) == as_text(by_default) ? "" : concat(", ", name, '=', as_text(value));
}

}  // namespace kiln::detail

namespace kiln::nn {

/// Calls an op's function as this layer: meanwhile errors and profiles name the layer.
template <class Function, class... Arguments>
Tensor run_as(const Module& layer, Function function, const Arguments&... arguments) {
  const detail::ErrorScope scope(layer.path());
  return function(arguments...);
}

}  // namespace kiln::nn
