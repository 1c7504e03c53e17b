// The types of elements that files hold, and the dtype that each is loaded as.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "stored_array.h"

namespace kiln::detail {
namespace {

constexpr StoredType stored_as_is(DType dtype) { return {size_of(dtype), dtype}; }

template <class From, Element To>
To widen(From value) {
  return static_cast<To>(value);
}

int64_t from_u64(uint64_t value) {
  require(value <= INT64_MAX, "the U64 value ", value, " does not fit in i64, kiln's widest integer");
  return static_cast<int64_t>(value);
}

/// Stored as `From`, and loaded as `To` through `Convert`.
template <class From, Element To, To (*Convert)(From) = widen<From, To>>
constexpr StoredType stored_converted() {
  return {sizeof(From), dtype_of<To>, [](const std::byte* from, void* to, size_t count) {
            for (size_t i = 0; i < count; ++i) {
              From value;
              std::memcpy(&value, from + i * sizeof(From), sizeof(From));
              static_cast<To*>(to)[i] = Convert(value);
            }
          }};
}

// The upper byte of an f16.
Half from_e5m2(uint8_t bits) { return std::bit_cast<Half>(static_cast<uint16_t>(bits << 8)); }

// An 8-bit float that has no infinity, but for its NaN.
Half finite_value(uint8_t bits, int mantissa_bits, int bias) {
  const int exponent = (bits & 0x7F) >> mantissa_bits, mantissa = bits & ((1 << mantissa_bits) - 1);
  const int steps = exponent == 0 ? 2 * mantissa : mantissa + (1 << mantissa_bits);
  const float magnitude =
      static_cast<float>(steps) * std::bit_cast<float>((127 + exponent - bias - mantissa_bits) << 23);
  return Half(bits < 0x80 ? magnitude : -magnitude);
}

Half from_e4m3(uint8_t bits) { return (bits & 0x7F) == 0x7F ? Half(NAN) : finite_value(bits, 3, 7); }
// These two have their NaN in the place of a negative zero.
Half from_e4m3_fnuz(uint8_t bits) { return bits == 0x80 ? Half(NAN) : finite_value(bits, 3, 8); }
Half from_e5m2_fnuz(uint8_t bits) { return bits == 0x80 ? Half(NAN) : finite_value(bits, 2, 16); }
// Nothing but an exponent.
float from_e8m0(uint8_t bits) { return bits == 0xFF ? NAN : std::ldexp(1.0F, bits - 127); }

// The first entry of each dtype is the one that is written.
constexpr std::array<ElementType, 18> element_types{{
    {stored_as_is(DType::f64), "F64", "float64", "DoubleStorage", "f8", "d", 0x0E},
    {stored_as_is(DType::f32), "F32", "float32", "FloatStorage", "f4", "f", 0x0D},
    {stored_as_is(DType::f16), "F16", "float16", "HalfStorage", "f2", "e"},
    {stored_as_is(DType::bf16), "BF16", "bfloat16", "BFloat16Storage"},
    {stored_as_is(DType::i64), "I64", "int64", "LongStorage", "i8", "q"},
    {stored_as_is(DType::i32), "I32", "int32", "IntStorage", "i4", "i", 0x0C},
    {stored_as_is(DType::u8), "U8", "uint8", "ByteStorage", "u1", "B", 0x08},
    {stored_converted<uint8_t, bool>(), "BOOL", "bool", "BoolStorage", "b1", "?"},
    {stored_converted<int8_t, int32_t>(), "I8", "int8", "CharStorage", "i1", "b", 0x09},
    {stored_converted<int16_t, int32_t>(), "I16", "int16", "ShortStorage", "i2", "h", 0x0B},
    {stored_converted<uint16_t, int32_t>(), "U16", "uint16", "", "u2", "H"},
    {stored_converted<uint32_t, int64_t>(), "U32", "uint32", "", "u4", "I"},
    {stored_converted<uint64_t, int64_t, from_u64>(), "U64", "uint64", "", "u8", "Q"},
    {stored_converted<uint8_t, Half, from_e5m2>(), "F8_E5M2", "float8_e5m2"},
    {stored_converted<uint8_t, Half, from_e4m3>(), "F8_E4M3", "float8_e4m3fn"},
    {stored_converted<uint8_t, Half, from_e5m2_fnuz>(), "F8_E5M2FNUZ", "float8_e5m2fnuz"},
    {stored_converted<uint8_t, Half, from_e4m3_fnuz>(), "F8_E4M3FNUZ", "float8_e4m3fnuz"},
    {stored_converted<uint8_t, float, from_e8m0>(), "F8_E8M0", "float8_e8m0fnu"},
}};

}  // namespace

const ElementType* find_element_type(const std::function<bool(const ElementType&)>& is_it) {
  const auto* found = std::ranges::find_if(element_types, is_it);
  return found == element_types.end() ? nullptr : found;
}

}  // namespace kiln::detail
