#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <string>
#include <string_view>

namespace kiln::detail::csv {

/// A text in quotes, as RFC 4180 has it.
inline std::string text_cell(std::string_view text) {
  std::string cell = "\"";
  for (const char c : text) cell.append(c == '"' ? 2 : 1, c);
  return cell + '"';
}

/// The shortest text that reads back as this f64, and never as a whole number.
inline std::string real_cell(double value) {
  if (std::isnan(value)) return "nan";  // whatever its sign
  std::array<char, 32> text{};
  const std::string cell(text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr);
  return cell.find_first_of(".ei") == std::string::npos ? cell + ".0" : cell;
}

}  // namespace kiln::detail::csv
