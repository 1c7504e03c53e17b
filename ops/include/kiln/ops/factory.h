#pragma once

#include <initializer_list>
#include <optional>
#include <vector>

#include "kiln/tensor.h"

namespace kiln {
namespace detail {
Tensor from_host(const void* values, size_t count, DType dtype, const Shape& shape, const TensorOptions& options);
}

/// A vector of the numbers in braces. Without a dtype: f32 if any is floating, else i64, or bool.
Tensor tensor(std::initializer_list<Scalar> values, const TensorOptions& options = {});
/// The same numbers in this shape, in row-major order.
Tensor tensor(std::initializer_list<Scalar> values, const Shape& shape, const TensorOptions& options = {});

/// A tensor of these values in row-major order. Its dtype is `T`'s, unless the options give another.
template <Element T>
Tensor tensor(const std::vector<T>& values, const Shape& shape, const TensorOptions& options = {}) {
  if constexpr (std::is_same_v<T, bool>) {
    const std::vector<uint8_t> bytes(values.begin(), values.end());
    return detail::from_host(bytes.data(), bytes.size(), DType::boolean, shape, options);
  } else {
    return detail::from_host(values.data(), values.size(), dtype_of<T>, shape, options);
  }
}

/// A tensor of rank 1 on the CPU.
template <Element T>
Tensor tensor(const std::vector<T>& values) {
  return tensor(values, {static_cast<int64_t>(values.size())});
}

/// Every element is `fill_value`. Without a dtype: f32, i64 or bool, by the kind of the value.
Tensor full(const Shape& size, Scalar fill_value, const TensorOptions& options = {});
/// A tensor of zeros, f32 by default.
Tensor zeros(const Shape& shape, const TensorOptions& options = {});
/// A tensor of ones, f32 by default.
Tensor ones(const Shape& shape, const TensorOptions& options = {});

/// An n by m matrix, square by default, with ones on its diagonal and zeros elsewhere.
Tensor eye(int64_t n, std::optional<int64_t> m = {}, const TensorOptions& options = {});

/// The dtype and device of a tensor that is made like another. What is left out is that other's.
struct LikeOptions {
  std::optional<DType> dtype = {};
  std::optional<Device> device = {};

  /// These options, with what they leave out taken from `like`.
  TensorOptions or_those_of(const Tensor& like) const {
    return {dtype.value_or(like.dtype()), device.value_or(like.device())};
  }
};

/// As `empty`, with the input's shape, and by default its dtype and device.
Tensor empty_like(const Tensor& input, const LikeOptions& options = {});
/// As `full`, with the input's shape, and by default its dtype and device.
Tensor full_like(const Tensor& input, Scalar fill_value, const LikeOptions& options = {});
/// As `zeros`, with the input's shape, and by default its dtype and device.
Tensor zeros_like(const Tensor& input, const LikeOptions& options = {});
/// As `ones`, with the input's shape, and by default its dtype and device.
Tensor ones_like(const Tensor& input, const LikeOptions& options = {});

/// 0, 1, ... up to, and without, `stop`. Without a dtype: i64 if the arguments are integers, else f32.
Tensor arange(Scalar stop, const TensorOptions& options = {});
/// `start`, `start + step`, ... up to, and without, `stop`.
Tensor arange(Scalar start, Scalar stop, Scalar step = 1, const TensorOptions& options = {});

/// `steps` evenly spaced numbers from `start` to `end`, both included; f32 by default.
Tensor linspace(double start, double end, int64_t steps, const TensorOptions& options = {});

}  // namespace kiln
