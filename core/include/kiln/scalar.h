#pragma once

#include <cstdint>
#include <type_traits>

#include "kiln/dtype.h"

namespace kiln {

/// A plain number given to an op. It keeps its kind (bool, integer or floating), and integers stay exact.
class Scalar {
 public:
  Scalar() = default;

  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  Scalar(T value) : real_(static_cast<double>(value)) {
    if constexpr (std::is_floating_point_v<T>) {
      dtype_ = DType::f64;
      // Outside i64's range, and for NaN, the conversion is undefined.
      integer_ = real_ > -0x1p63 && real_ < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN;
    } else {
      dtype_ = std::is_same_v<T, bool> ? DType::boolean : DType::i64;
      integer_ = static_cast<int64_t>(value);
    }
  }

  /// f64, i64 or boolean.
  DType dtype() const { return dtype_; }

  /// The value converted to `T`.
  template <class T>
  T as() const {
    if constexpr (std::is_same_v<T, bool>) {
      return real_ != 0;
    } else if constexpr (std::is_integral_v<T>) {
      return static_cast<T>(integer_);
    } else if constexpr (std::is_floating_point_v<T>) {
      return static_cast<T>(real_);
    } else {
      return T(static_cast<float>(real_));
    }
  }

 private:
  double real_ = 0;
  int64_t integer_ = 0;
  DType dtype_ = DType::i64;
  [[maybe_unused]] uint8_t padding_[7] = {};  // so that equal numbers have equal bytes
};

}  // namespace kiln
