#include "tensor_text.h"

#include <algorithm>
#include <array>
#include <sstream>

#include "kiln/kernel/layout.h"

namespace kiln::detail {
namespace {

constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
constexpr uint8_t no_digit = 64;
constexpr auto digit_values = [] {
  std::array<uint8_t, 256> values{};
  values.fill(no_digit);
  for (size_t i = 0; i < digits.size(); ++i) values[static_cast<uint8_t>(digits[i])] = static_cast<uint8_t>(i);
  return values;
}();

size_t base64_size(size_t bytes) { return 4 * ceil_div(bytes, 3); }

void append_base64(std::string& text, const uint8_t* bytes, size_t count) {
  size_t at = text.size();
  text.resize(at + base64_size(count), '=');
  uint32_t bits = 0, held = 0;
  for (size_t i = 0; i < count; ++i) {
    bits = bits << 8 | bytes[i];
    for (held += 8; held >= 6; held -= 6) text[at++] = digits[bits >> (held - 6) & 63];
  }
  if (held > 0) text[at] = digits[bits << (6 - held) & 63];
}

bool read_base64(std::string_view text, uint8_t* bytes, size_t count) {
  uint32_t bits = 0, held = 0;
  size_t at = 0;
  for (size_t i = 0; i < count; ++i) {
    for (; held < 8; held += 6) {
      const uint8_t value = digit_values[static_cast<uint8_t>(text[at++])];
      if (value == no_digit) return false;
      bits = bits << 6 | value;
    }
    held -= 8;
    bytes[i] = static_cast<uint8_t>(bits >> held);
  }
  return text.find_first_not_of('=', at) == std::string_view::npos;
}

}  // namespace

std::string tensor_to_text(const Tensor& tensor) {
  std::string text(to_string(tensor.dtype()));
  for (const int64_t size : tensor.shape()) text.append(1, ' ').append(std::to_string(size));
  text += ':';
  append_base64(text, static_cast<const uint8_t*>(tensor.raw_data()), tensor.nbytes());
  return text;
}

Tensor tensor_from_text(std::string_view text) {
  using enum DType;
  constexpr std::array dtypes{f64, f32, f16, bf16, i64, i32, u8, boolean};
  const size_t colon = text.find(':');
  if (colon == std::string_view::npos) return {};
  std::istringstream words{std::string(text.substr(0, colon))};
  std::string name;
  words >> name;
  const auto* dtype = std::ranges::find(dtypes, name, [](DType known) { return to_string(known); });
  if (dtype == dtypes.end()) return {};

  // The sizes are checked against the text's length before any memory is taken for them.
  const std::string_view encoded = text.substr(colon + 1);
  Shape shape;
  auto count = static_cast<int64_t>(size_of(*dtype));
  while (!words.eof()) {
    int64_t size = -1;
    if (!(words >> size) || size < 0 || shape.rank() == max_rank || __builtin_mul_overflow(count, size, &count))
      return {};
    shape.push_back(size);
  }
  if (base64_size(count) != encoded.size()) return {};
  const Tensor tensor = empty(shape, {*dtype});
  auto* bytes = static_cast<uint8_t*>(tensor.raw_data());
  if (!read_base64(encoded, bytes, count)) return {};
  return *dtype == boolean && std::any_of(bytes, bytes + count, [](uint8_t byte) { return byte > 1; }) ? Tensor()
                                                                                                       : tensor;
}

}  // namespace kiln::detail
