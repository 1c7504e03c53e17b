// Lesson 8, step 1: a tape for single numbers.
#pragma once

#include <cmath>
#include <vector>

namespace scalar {

/// What the tape keeps of one operation: where its inputs came from, and how fast its result changes with each.
struct Entry {
  struct Input {
    int place;
    double slope;
  };
  std::vector<Input> inputs;
};

inline std::vector<Entry> tape;

/// A value, and the place on the tape of the operation that made it.
struct Number {
  double value;
  int place;
};

inline Number record(double value, const std::vector<Entry::Input>& inputs = {}) {
  tape.push_back({inputs});
  return {value, static_cast<int>(tape.size()) - 1};
}

inline Number operator+(Number a, Number b) { return record(a.value + b.value, {{a.place, 1}, {b.place, 1}}); }
inline Number operator*(Number a, Number b) {
  return record(a.value * b.value, {{a.place, b.value}, {b.place, a.value}});
}
inline Number sin(Number x) { return record(std::sin(x.value), {{x.place, std::cos(x.value)}}); }

/// The gradient of `result` for every place up to its own.
inline std::vector<double> backward(Number result) {
  std::vector<double> grads(result.place + 1);
  grads[result.place] = 1;
  for (int place = result.place; place >= 0; --place) {
    for (const Entry::Input& input : tape[place].inputs) grads[input.place] += grads[place] * input.slope;
  }
  return grads;
}

}  // namespace scalar
