// Lesson 8, step 3: a tape for arrays.
#pragma once

#include <cmath>
#include <optional>

#include "array.h"

namespace mini {

/// Turns the gradient of an op's result into a gradient for each of its inputs.
using Rule = std::function<std::vector<Array>(const Array& dy)>;

struct Entry {
  Array value;
  std::vector<int> inputs;  // their places
  Rule rule;
};

inline std::vector<Entry> tape;

/// A place on the tape. It is valid until the tape is cleared.
struct Tensor {
  int place;

  Array value() const { return tape.at(place).value; }
};

/// With no inputs, it makes a leaf, such as a weight.
inline Tensor record(const Array& value, const std::vector<Tensor>& inputs = {}, const Rule& rule = {}) {
  tape.push_back({value, {}, rule});
  for (const Tensor input : inputs) tape.back().inputs.push_back(input.place);
  return {static_cast<int>(tape.size()) - 1};
}

/// The gradient of the sum of `result`, for each of `wanted`.
inline std::vector<Array> grad(Tensor result, const std::vector<Tensor>& wanted) {
  std::vector<std::optional<Array>> grads(tape.size());
  grads[result.place] = stretch({{}, {1}}, result.value().shape);
  for (int place = result.place; place >= 0; --place) {
    const Entry& entry = tape[place];
    if (!grads[place] || entry.inputs.empty()) continue;
    const std::vector<Array> parts = entry.rule(*grads[place]);
    for (size_t i = 0; i < entry.inputs.size(); ++i) {
      const int input = entry.inputs[i];
      const Array part = sum_to(parts.at(i), tape[input].value.shape);  // undoes any broadcast
      grads[input] = grads[input] ? *grads[input] + part : part;
    }
  }
  std::vector<Array> found(wanted.size());
  std::ranges::transform(wanted, found.begin(),
                         [&](Tensor x) { return grads[x.place].value_or(Array{x.value().shape}); });
  return found;
}

// The ops. Each works out its value, and leaves a rule that keeps what it will need.

inline Tensor operator+(Tensor a, Tensor b) {
  return record(a.value() + b.value(), {a, b}, [](const Array& dy) { return std::vector{dy, dy}; });
}

inline Tensor operator-(Tensor a, Tensor b) {
  return record(a.value() - b.value(), {a, b}, [](const Array& dy) { return std::vector{dy, -dy}; });
}

inline Tensor operator*(Tensor a, Tensor b) {
  const auto rule = [a, b](const Array& dy) { return std::vector{dy * b.value(), dy * a.value()}; };
  return record(a.value() * b.value(), {a, b}, rule);
}

inline Tensor tanh(Tensor x) {
  const Array y = map(x.value(), [](double value) { return std::tanh(value); });
  return record(y, {x}, [y](const Array& dy) { return std::vector{dy - dy * y * y}; });
}

/// Sums over the dimensions that `shape` has as 1, or lacks.
inline Tensor sum_to(Tensor x, const Shape& shape) {
  const auto rule = [x](const Array& dy) { return std::vector{stretch(dy, x.value().shape)}; };
  return record(sum_to(x.value(), shape), {x}, rule);
}

inline Tensor reshape(Tensor x, const Shape& shape) {
  if (count(shape) != count(x.value().shape))
    throw std::invalid_argument("reshape cannot change the number of elements");
  const auto rule = [x](const Array& dy) { return std::vector{Array{x.value().shape, dy.values}}; };
  return record({shape, x.value().values}, {x}, rule);
}

/// [m, k] by [k, n]. It is made of other ops, and so needs no rule.
inline Tensor matmul(Tensor a, Tensor b) {
  const int m = a.value().shape.at(0), k = b.value().shape.at(0), n = b.value().shape.at(1);
  return reshape(sum_to(reshape(a, {m, k, 1}) * b, {m, 1, n}), {m, n});
}

}  // namespace mini
