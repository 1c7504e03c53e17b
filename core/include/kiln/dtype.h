#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>
#include <type_traits>

#include "kiln/half.h"

namespace kiln {

/// The type of a tensor's elements.
enum class DType : uint8_t { f64, f32, f16, bf16, i64, i32, u8, boolean };

/// Bytes in one element.
constexpr size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::f64:
    case DType::i64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f16:
    case DType::bf16: return 2;
    default: return 1;
  }
}

/// Whether this is f64, f32, f16 or bf16.
constexpr bool is_floating(DType dtype) { return dtype <= DType::bf16; }

/// The dtype that two tensors of these dtypes give together, by PyTorch's rules.
DType promote_types(DType a, DType b);

/// "f32", "i64", "bool" and so on.
std::string_view to_string(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

namespace detail {

template <class T>
constexpr DType find_dtype() {
  if (std::is_same_v<T, Half>) return DType::f16;
  if (std::is_same_v<T, BFloat16>) return DType::bf16;
  if (std::is_same_v<T, bool>) return DType::boolean;
  if (std::is_floating_point_v<T>) return sizeof(T) == 8 ? DType::f64 : DType::f32;
  return sizeof(T) == 8 ? DType::i64 : sizeof(T) == 4 ? DType::i32 : DType::u8;
}

template <class T, class... Types>
inline constexpr bool is_one_of = (std::is_same_v<T, Types> || ...);

template <class T>
inline constexpr bool is_element = is_one_of<T, double, float, Half, BFloat16, int64_t, int32_t, uint8_t, bool>;

}  // namespace detail

/// A C++ type that a tensor can hold.
template <class T>
concept Element = detail::is_element<std::remove_const_t<T>>;

/// The dtype whose elements are `T`.
template <Element T>
inline constexpr DType dtype_of = detail::find_dtype<std::remove_const_t<T>>();

}  // namespace kiln
