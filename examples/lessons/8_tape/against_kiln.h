// Holds the lesson's tape to kiln's.
#pragma once

#include <kiln/kiln.h>

#include <cstdio>

#include "tape.h"

namespace lesson {

using MiniTensors = std::vector<mini::Tensor>;

inline mini::Array to_array(const kiln::Tensor& x) {
  return {{x.shape().begin(), x.shape().end()}, x.detach().to_vector<double>()};
}

/// The largest difference between two elements. It is infinite for a NaN, or if the shapes differ.
inline double distance(const mini::Array& found, const kiln::Tensor& exact) {
  const mini::Array wanted = to_array(exact);
  if (found.shape != wanted.shape) return HUGE_VAL;
  double largest = 0;
  for (const double each : (found - wanted).values)
    largest = std::max(largest, std::isnan(each) ? HUGE_VAL : std::abs(each));
  return largest;
}

inline kiln::Tensor normal(const kiln::Shape& shape) { return kiln::randn(shape, {kiln::DType::f64}); }

inline void print_heading() {
  std::printf("  %-40s%10s%12s\n", "largest difference from kiln, in", "values", "gradients");
}

/// Runs one function on each tape, prints how far apart they end, and tells whether only rounding explains it.
inline bool agree(const char* label, const kiln::TensorList& inputs,
                  const std::function<mini::Tensor(const MiniTensors&)>& ours,
                  const std::function<kiln::Tensor(const kiln::TensorList&)>& kilns) {
  mini::tape.clear();
  MiniTensors leaves;
  kiln::TensorList tracked;
  for (const kiln::Tensor& input : inputs) {
    leaves.push_back(mini::record(to_array(input)));
    tracked.push_back(input.detach().requires_grad_());
  }
  const mini::Tensor found = ours(leaves);
  const kiln::Tensor wanted = kilns(tracked);
  const double in_values = distance(found.value(), wanted);

  // With a plain sum every dy would be 1, and a rule that forgot it would pass.
  double in_gradients = HUGE_VAL;
  if (std::isfinite(in_values)) {
    const kiln::Tensor dy = normal(wanted.shape());
    const std::vector<mini::Array> grads = grad(found * mini::record(to_array(dy)), leaves);
    const kiln::TensorList exact = kiln::grad(kiln::sum(wanted * dy), tracked);
    in_gradients = 0;
    for (size_t i = 0; i < exact.size(); ++i) in_gradients = std::max(in_gradients, distance(grads[i], exact[i]));
  }
  std::printf("  %-40s%10.0e%12.0e\n", label, in_values, in_gradients);
  return std::max(in_values, in_gradients) < 1e-10;
}

}  // namespace lesson
