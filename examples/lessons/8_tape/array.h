// Lesson 8, step 2: arrays of any shape, with broadcasting. Nothing here knows of gradients.
#pragma once

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <vector>

namespace mini {

using Shape = std::vector<int>;

inline int count(const Shape& shape) { return std::accumulate(shape.begin(), shape.end(), 1, std::multiplies()); }

/// The last dimension's elements are neighbours in `values`. With no dimensions, there is one value.
struct Array {
  Shape shape;
  std::vector<double> values = std::vector<double>(count(shape));
};

/// The shape that both stretch to. They are lined up at the right, and a size of 1, or a missing one, stretches.
inline Shape broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) std::swap(a, b);
  for (auto own = a.rbegin(), other = b.rbegin(); other != b.rend(); ++own, ++other) {
    if (*own != *other && *own != 1 && *other != 1) throw std::invalid_argument("the shapes do not broadcast");
    if (*own == 1) *own = *other;
  }
  return a;
}

/// Which element of an array of shape `small` is seen at element `i`, when it is stretched to `large`.
inline int source(int i, const Shape& large, const Shape& small) {
  int place = 0, stride = 1;
  for (auto from = large.rbegin(), to = small.rbegin(); to != small.rend(); ++from, ++to) {
    if (*to != 1) place += i % *from * stride;
    i /= *from;
    stride *= *to;
  }
  return place;
}

/// Copies each element to every place that sees it.
inline Array stretch(const Array& x, const Shape& shape) {
  Array y{shape};
  for (int i = 0; i < count(shape); ++i) y.values[i] = x.values[source(i, shape, x.shape)];
  return y;
}

/// The same links, walked the other way: adds up the places that see each element.
inline Array sum_to(const Array& x, const Shape& shape) {
  Array y{shape};
  for (int i = 0; i < count(x.shape); ++i) y.values[source(i, x.shape, shape)] += x.values[i];
  return y;
}

inline Array map(Array x, const std::function<double(double)>& f) {
  for (double& value : x.values) value = f(value);
  return x;
}

inline Array zip(const Array& a, const Array& b, const std::function<double(double, double)>& f) {
  const Shape shape = broadcast(a.shape, b.shape);
  Array y = stretch(a, shape);
  std::ranges::transform(y.values, stretch(b, shape).values, y.values.begin(), f);
  return y;
}

inline Array operator+(const Array& a, const Array& b) { return zip(a, b, std::plus()); }
inline Array operator-(const Array& a, const Array& b) { return zip(a, b, std::minus()); }
inline Array operator*(const Array& a, const Array& b) { return zip(a, b, std::multiplies()); }
inline Array operator/(const Array& a, const Array& b) { return zip(a, b, std::divides()); }
inline Array operator-(const Array& x) { return map(x, std::negate()); }

}  // namespace mini
