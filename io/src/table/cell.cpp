#include "cell.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <iomanip>
#include <limits>

#include "kiln/kernel/require.h"
#include "src/text.h"

namespace kiln::detail::csv {
namespace {

using Limits = std::numeric_limits<double>;

struct Word {
  std::string_view text;
  CellKind kind;
  double value = Limits::quiet_NaN();
};

constexpr std::array<Word, 17> words{{
    {"nan", CellKind::null},
    {"-nan", CellKind::null},
    {"na", CellKind::null},
    {"n/a", CellKind::null},
    {"#n/a", CellKind::null},
    {"<na>", CellKind::null},
    {"null", CellKind::null},
    {"none", CellKind::null},
    {"?", CellKind::null},
    {"inf", CellKind::infinity, Limits::infinity()},
    {"+inf", CellKind::infinity, Limits::infinity()},
    {"-inf", CellKind::infinity, -Limits::infinity()},
    {"infinity", CellKind::infinity, Limits::infinity()},
    {"+infinity", CellKind::infinity, Limits::infinity()},
    {"-infinity", CellKind::infinity, -Limits::infinity()},
    {"true", CellKind::truth, 1},
    {"false", CellKind::truth, 0},
}};

constexpr std::string_view minus_sign = "\u2212";
// What groups thousands whichever the decimal mark is.
constexpr std::array<std::string_view, 6> group_marks{" ", "'", "\u2019", "\u00A0", "\u2009", "\u202F"};
// What spreadsheets put round a number that they format.
constexpr std::array<std::string_view, 12> ornaments{"%", "$", "\u20AC", "\u00A3",   "\u00A5", "\u20B9",
                                                     "(", ")", "-",      minus_sign, ".",      ","};

constexpr std::array<std::string_view, 8> fillers{"-", ".", "*", "_", "?", "\u2013", "\u2014", "\u2026"};
constexpr std::array<std::string_view, 14> marker_words{
    "missing", "unknown", "unk", "not available", "no data", "nil",       "n.a.",
    "n.d.",    "nd",      "n/d", "tbd",           "error",   "undefined", "\\n"};
constexpr std::array<std::string_view, 6> bounds{"<", ">", "=", "~", "\u2264", "\u2265"};

const Word* word_of(std::string_view text) {
  if (text.size() > std::string_view("+infinity").size()) return nullptr;
  const std::string lower = lower_case(text);
  const auto* found = std::ranges::find(words, std::string_view(lower), &Word::text);
  return found == words.end() ? nullptr : found;
}

size_t consume_digits(std::string_view& text) {
  const size_t count = std::ranges::find_if_not(text, is_digit) - text.begin();
  text.remove_prefix(count);
  return count;
}

bool consume_sign(std::string_view& text) {
  return consume(text, "-") || consume(text, "+") || consume(text, minus_sign);
}

template <class Marks>
bool consume_any(std::string_view& text, const Marks& marks) {
  return std::ranges::any_of(marks, [&](std::string_view mark) { return consume(text, mark); });
}

// One run of digits and marks with ornaments round it, such as $5, 12%, (3.5), 5- or 1,23,456. Not 10-19 or 1.2.3.
bool is_bad_number(std::string_view text) {
  const auto consume_ornaments = [&] {
    const size_t before = text.size();
    while (consume_any(text, ornaments) || consume_any(text, group_marks)) {
    }
    return text.size() < before;
  };
  consume(text, "+");  // no ornament, as in a telephone number or the class "60+"
  const bool has_prefix = consume_ornaments();
  const std::string_view start = text;
  while (consume_digits(text) > 0 && (consume(text, ".") || consume(text, ",") || consume_any(text, group_marks))) {
  }
  const std::string_view digits = start.substr(0, start.size() - text.size());
  const bool has_suffix = consume_ornaments();
  return !digits.empty() && text.empty() && (has_prefix || has_suffix || digits.find(',') != std::string_view::npos);
}

// As from_chars wants it.
std::string plain_number(std::string_view text, char decimal) {
  std::string plain = consume(text, minus_sign) ? "-" : "";
  for (const char c : text) {
    if (is_digit(c) || c == '-') plain += c;
    if (c == decimal) plain += '.';
    if (c == 'e' || c == 'E' || c == 'D') plain += 'e';
  }
  return plain;
}

template <class Number>
bool parse(std::string_view text, Number& value) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size();
}

// Whether a number that is out of f64's range is nearer to 0 than to infinity.
bool is_tiny(std::string_view plain) {
  const size_t e = std::min(plain.find('e'), plain.size());
  double exponent = 0;
  if (e < plain.size() && !parse(plain.substr(e + 1), exponent)) return plain[e + 1] == '-';
  const auto point = static_cast<double>(std::min(plain.find('.'), e));
  return point - static_cast<double>(plain.find_first_of("123456789")) + exponent < 0;
}

}  // namespace

std::optional<NumberForm> number_form(std::string_view text, char decimal) {
  NumberForm form;
  consume_sign(text);
  const bool may_group = !text.starts_with('0');
  size_t digits = consume_digits(text);
  if (may_group && digits >= 1 && digits <= 3) {
    while (!text.empty() && text.front() != decimal) {
      const bool is_other_mark = consume(text, decimal == '.' ? "," : ".");
      if (!is_other_mark && !consume_any(text, group_marks)) break;
      if (consume_digits(text) != 3) return std::nullopt;
      form.has_groups |= is_other_mark;
    }
  }
  if (consume(text, {&decimal, 1})) {
    const size_t decimals = consume_digits(text);
    if (decimals == 0 && decimal == ',') return std::nullopt;
    digits += decimals;
    form.is_whole = false;
  }
  if (digits == 0) return std::nullopt;
  // Fortran writes 1.5D+03.
  if (!form.has_groups && (consume(text, "e") || consume(text, "E") || (!form.is_whole && consume(text, "D")))) {
    if (!consume(text, "-")) consume(text, "+");
    if (consume_digits(text) == 0) return std::nullopt;
    form.is_whole = false;
  }
  return text.empty() ? std::optional(form) : std::nullopt;
}

std::optional<NumberForm> number_form(std::string_view text) {
  const std::optional<NumberForm> with_point = number_form(text, '.');
  return with_point ? with_point : number_form(text, ',');
}

CellReading read_cell(std::string_view text, const std::vector<std::string>& missing) {
  if (text.empty() || std::ranges::find(missing, text) != missing.end()) return {CellKind::missing};
  const CellReading number{CellKind::number, number_form(text, '.'), number_form(text, ',')};
  if (number.with_point || number.with_comma) return number;
  if (const Word* word = word_of(text)) return {word->kind};
  return {is_bad_number(text) ? CellKind::bad_number : CellKind::text};
}

bool is_fraction(std::string_view text) { return !number_form(text).value_or(NumberForm{}).is_whole; }

bool is_filler(std::string_view text) {
  while (consume_any(text, fillers)) {
  }
  return text.empty();
}

bool is_marker(std::string_view text) {
  if (is_filler(text) || std::ranges::find(marker_words, lower_case(text)) != marker_words.end()) return true;
  if (text.starts_with('#')) return text.ends_with('!') || text.ends_with('?') || text.ends_with('#');
  if (!consume_any(text, bounds)) return false;
  while (consume_any(text, bounds) || consume(text, " ")) {
  }
  return number_form(text).has_value();
}

// One letter right after a whole number makes a code, "12A", and "th" a rank.
std::string_view unit_of(std::string_view text) {
  consume_sign(text);
  if (consume_digits(text) == 0) return {};
  const size_t rest = std::min(text.find_first_not_of("0123456789., "), text.size());
  const std::string_view unit = text.substr(rest);
  return !unit.empty() && is_letter(unit.front()) && text.size() > 1 && !text.starts_with("th") ? unit : "";
}

std::optional<double> real_value(std::string_view text, char decimal) {
  double value = 0;
  if (decimal == '.' && is_digit(text.back()) && parse(text, value)) return value;
  if (const Word* word = is_digit(text.back()) ? nullptr : word_of(text)) return word->value;
  const std::string plain = plain_number(text, decimal);
  if (parse(plain, value)) return value;
  if (!is_tiny(plain)) return std::nullopt;
  return plain.starts_with('-') ? -0.0 : 0.0;
}

std::optional<int64_t> whole_value(std::string_view text, char decimal) {
  int64_t value = 0;
  return parse(text, value) || parse(plain_number(text, decimal), value) ? std::optional(value) : std::nullopt;
}

std::string text_cell(std::string_view text) { return concat(std::quoted(text, '"', '"')); }

std::string real_cell(double value) {
  if (std::isnan(value)) return "nan";  // whatever its sign
  std::array<char, 32> text{};
  const std::string cell(text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr);
  return cell.find_first_of(".ei") == std::string::npos ? cell + ".0" : cell;
}

}  // namespace kiln::detail::csv
