#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::detail::csv {

/// How a number is written.
struct NumberForm {
  bool is_whole = true;     ///< It has no decimal mark and no exponent.
  bool has_groups = false;  ///< It has points or commas between its thousands.
};

/// The form of `text` as a number with this decimal mark, if it is one.
std::optional<NumberForm> number_form(std::string_view text, char decimal);
/// The same before the mark is settled: with a decimal point, or else a comma.
std::optional<NumberForm> number_form(std::string_view text);

enum class CellKind {
  missing,  ///< Empty, or as the user spells it.
  null,     ///< A word such as NA: missing among numbers, and a name among names.
  infinity,
  truth,
  number,
  bad_number,  ///< Meant as a number, but with a currency, a percent sign or misplaced marks.
  text,
};

/// What a cell can be, before its column and the file's decimal mark are known.
struct CellReading {
  CellKind kind;
  std::optional<NumberForm> with_point = {}, with_comma = {};
};

CellReading read_cell(std::string_view text, const std::vector<std::string>& missing);

/// Whether a cell is a number with a decimal mark or an exponent.
bool is_fraction(std::string_view text);
/// Whether a text is only dashes, dots or stars, as people put where they have no value.
bool is_filler(std::string_view text);
/// Whether a text stands in for a number: a filler, a word such as "unknown", a spreadsheet's error or a bound, "<5".
bool is_marker(std::string_view text);
/// What follows the number in a text such as "12 kg"; empty if it is not of that form.
std::string_view unit_of(std::string_view text);

/// The value of a number, truth or infinity; NaN for a null. Nothing if it is too large.
std::optional<double> real_value(std::string_view text, char decimal);
/// The value of a whole number. Nothing if it is too large.
std::optional<int64_t> whole_value(std::string_view text, char decimal);

/// A text in quotes, as RFC 4180 has it.
std::string text_cell(std::string_view text);
/// The shortest text that reads back as this f64, and never as a whole number.
std::string real_cell(double value);

constexpr bool is_exact_in_f64(int64_t value) {
  const auto real = static_cast<double>(value);
  return real < 0x1p63 && static_cast<int64_t>(real) == value;
}

}  // namespace kiln::detail::csv
