#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <utility>
#include <vector>

namespace kiln {

/// A size along height and width: one number for both, or `{height, width}`.
struct Size2d {
  int64_t height, width;

  constexpr Size2d(int64_t both) : height(both), width(both) {}
  constexpr Size2d(int64_t along_height, int64_t along_width) : height(along_height), width(along_width) {}

  friend constexpr bool operator==(const Size2d&, const Size2d&) = default;
};

/// Prints as `[3, 5]`.
std::ostream& operator<<(std::ostream& out, const Size2d& size);

/// Zeros around an image: one number, `{height, width}`, or `Padding::same`.
class Padding {
 public:
  /// As much as keeps the image's size, with an odd row or column after it. Needs stride 1.
  static const Padding same;

  constexpr Padding(int64_t both) : size_(both) {}
  constexpr Padding(int64_t height, int64_t width) : size_(height, width) {}
  constexpr Padding(Size2d size) : size_(size) {}

  /// Whether this is `same`.
  constexpr bool is_same() const { return is_same_; }
  /// On each side; 0 for `same`.
  constexpr Size2d size() const { return size_; }

 private:
  constexpr Padding() : size_(0), is_same_(true) {}

  Size2d size_;
  bool is_same_ = false;
};

inline constexpr Padding Padding::same{};

/// Numbers for the dimensions after the channels: one for all, one for each as in `{depth, height, width}`, or `{}`.
template <class T>
struct PerAxis {
  std::vector<T> values;

  PerAxis() = default;
  PerAxis(T all) : values{all} {}
  PerAxis(std::initializer_list<T> each) : values(each) {}
  PerAxis(std::vector<T> each) : values(std::move(each)) {}
};

/// The sizes or steps of a window or an image, and the factors by which an image grows.
using AxisSizes = PerAxis<int64_t>;
using AxisFactors = PerAxis<double>;

/// Zeros around a volume: one number, `{depth, height, width}`, or `Padding::same`.
struct Padding3d {
  AxisSizes size;  ///< On each side.
  bool is_same = false;

  Padding3d(int64_t all) : size(all) {}
  Padding3d(int64_t depth, int64_t height, int64_t width) : size{depth, height, width} {}
  Padding3d(AxisSizes sizes) : size(std::move(sizes)) {}
  Padding3d(Padding flat) : size{flat.size().height, flat.size().width}, is_same(flat.is_same()) {
    if (is_same) size = 0;
  }
};

}  // namespace kiln
