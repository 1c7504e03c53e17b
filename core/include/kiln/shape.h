#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <vector>

namespace kiln {

/// The most dimensions that a tensor can have.
inline constexpr int max_rank = 8;

/// Up to `max_rank` integers, held inline: a tensor's sizes or strides. Going past that limit is an error.
class Shape {
 public:
  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(sizes.begin(), sizes.size()) {}
  Shape(const std::vector<int64_t>& sizes) : Shape(sizes.data(), sizes.size()) {}

  /// `rank` copies of `value`.
  static Shape filled(int rank, int64_t value);

  /// The number of entries, and whether that is 0.
  int rank() const { return static_cast<int>(rank_); }
  bool empty() const { return rank_ == 0; }

  /// The product of the sizes; 1 for rank 0.
  int64_t numel() const {
    int64_t product = 1;
    for (const int64_t size : *this) product *= size;
    return product;
  }

  /// Unchecked; a negative index counts from the end.
  int64_t operator[](int64_t i) const { return sizes_[i < 0 ? i + rank_ : i]; }
  int64_t& operator[](int64_t i) { return sizes_[i < 0 ? i + rank_ : i]; }

  /// The entries as a range.
  const int64_t* begin() const { return sizes_; }
  const int64_t* end() const { return sizes_ + rank_; }
  int64_t* begin() { return sizes_; }
  int64_t* end() { return sizes_ + rank_; }

  /// Add or remove an entry, at the end or at a position from 0.
  void push_back(int64_t size) { insert(rank(), size); }
  void insert(int position, int64_t size);
  void erase(int position);

  /// The entries from `first` up to, and without, `last`.
  Shape slice(int first, int last) const { return {sizes_ + first, static_cast<size_t>(last - first)}; }

  friend bool operator==(const Shape& a, const Shape& b) {
    if (a.rank_ != b.rank_) return false;
    for (int i = 0; i < a.rank_; ++i) {
      if (a.sizes_[i] != b.sizes_[i]) return false;
    }
    return true;
  }

 private:
  template <class T>  // a template, so that {0, 3} never reads as a null pointer and a count
  Shape(const T* sizes, size_t count) : rank_(checked_rank(count)) {
    for (int i = 0; i < rank_; ++i) sizes_[i] = sizes[i];
  }
  static int checked_rank(size_t count);

  int64_t sizes_[max_rank] = {};
  int64_t rank_ = 0;  // this wide, so that there is no padding
};

/// Steps between neighbours along each dimension, in elements.
using Strides = Shape;

/// The dimensions that a reduction runs over: one (`-1`), several (`{0, 2}`), or all of them (`{}`).
class Dims : public Shape {
 public:
  Dims() = default;
  Dims(int64_t dim) : Shape{dim} {}
  Dims(std::initializer_list<int64_t> dims) : Shape(dims) {}
  Dims(const Shape& dims) : Shape(dims) {}
};

/// Prints as `[128, 10]`.
std::ostream& operator<<(std::ostream& out, const Shape& shape);

/// Row-major strides.
Strides contiguous_strides(const Shape& shape);

/// The shape that `a` and `b` broadcast to; an error if there is none.
Shape broadcast_shapes(const Shape& a, const Shape& b);

}  // namespace kiln
