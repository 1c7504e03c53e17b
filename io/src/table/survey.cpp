#include "survey.h"

#include <algorithm>

#include "src/text.h"

namespace kiln::detail::csv {

void Example::keep_first(const Place& where, std::string_view cell) {
  if (!place) *this = {where, excerpt(cell)};
}

void Example::keep_first(const Example& other) {
  if (other && (!place || other.place < place)) *this = other;
}

std::ostream& operator<<(std::ostream& out, const Example& example) {
  return out << example.place << ": " << example.text;
}

void DecimalSurvey::add(const CellReading& number, const Place& place, std::string_view cell) {
  if (!number.with_point || !number.with_comma) {
    (number.with_point ? needs_point_ : needs_comma_).keep_first(place, cell);
    has_sure_groups_ |= (number.with_point ? number.with_point : number.with_comma)->has_groups;
  } else if (number.with_comma->has_groups) {
    either_point_.keep_first(place, cell);
  } else if (number.with_point->has_groups) {
    either_comma_.keep_first(place, cell);
  } else if (number.with_point->is_whole) {
    (cell.size() - (is_digit(cell.front()) ? 0 : 1) <= 3 ? has_short_whole_ : has_long_whole_) = true;
  }
}

void DecimalSurvey::merge(const DecimalSurvey& column) {
  needs_point_.keep_first(column.needs_point_);
  needs_comma_.keep_first(column.needs_comma_);
  either_point_.keep_first(column.either_point_);
  either_comma_.keep_first(column.either_comma_);
  if (column.has_short_whole_ && !column.has_long_whole_) beside_whole_.keep_first(column.either_point_);
  has_sure_groups_ |= column.has_sure_groups_;
}

char DecimalSurvey::mark(std::optional<char> given, char separator) const {
  if (given) {
    const Example& wrong = *given == '.' ? needs_comma_ : needs_point_;
    require(!wrong, wrong, " is not a number with the decimal mark '", *given, "'");
    return *given;
  }
  if (needs_point_ && needs_comma_) {
    const bool point_is_first = needs_point_.place < needs_comma_.place;
    const Example& first = point_is_first ? needs_point_ : needs_comma_;
    fail(point_is_first ? needs_comma_ : needs_point_, " has a decimal ", point_is_first ? "comma" : "point", ", but ",
         first.text, " at ", first.place, " has a decimal ", point_is_first ? "point" : "comma",
         "; correct one, or list its column in the option text_columns");
  }
  const auto refuse = [](const Example& example) {
    require(!example, example, " is ambiguous: its mark may start the decimals or group thousands; ",
            "set the option decimal to ',' or '.'");
  };
  // A mark is taken to group thousands only where another number shows that this file groups them.
  if (!has_sure_groups_) refuse(needs_comma_ ? either_point_ : either_comma_);
  // Semicolons mostly come from places where 1.234 is above a thousand.
  if (!needs_point_ && !needs_comma_) refuse(separator == ';' ? either_point_ : beside_whole_);
  return needs_comma_ ? ',' : '.';
}

void Tally::add(std::string_view cell) {
  ++count_;
  if (different() <= few && !has(cell)) different_.emplace(cell);
}

void ColumnSurvey::add(const Record& row, size_t index, const std::vector<std::string>& missing) {
  const std::string_view cell = row[index];
  const Place place = row.place(index);
  const bool is_bare = !row.is_quoted(index);
  const CellReading reading = texts_.has(cell) ? CellReading{CellKind::text} : read_cell(cell, missing);
  switch (reading.kind) {
    case CellKind::missing: has_missing_ = true; return;
    case CellKind::null:
      has_null_ = true;
      has_bare_null_ |= is_bare;
      return;
    case CellKind::number:
      number_.keep_first(place, cell);
      numbers_.add(cell);
      has_comma_ |= !is_bare && cell.find(',') != std::string_view::npos;
      has_point_fraction_ |= reading.with_point && !reading.with_point->is_whole;
      has_comma_fraction_ |= reading.with_comma && !reading.with_comma->is_whole;
      decimals_.add(reading, place, cell);
      break;
    case CellKind::bad_number:
      bad_number_.keep_first(place, cell);
      numbers_.add(cell);
      break;
    case CellKind::text: add_text(cell, place); break;
    case CellKind::truth: truth_.keep_first(place, cell); break;
    case CellKind::infinity: has_infinity_ = true; break;
  }
  (is_bare ? has_bare_ : has_quoted_) = true;
}

void ColumnSurvey::add_text(std::string_view cell, const Place& place) {
  text_.keep_first(place, cell);
  if (!texts_.has(cell) && is_marker(cell)) return;
  if (texts_.count() == 0) unit_ = unit_of(cell);
  has_one_unit_ = has_one_unit_ && !unit_.empty() && unit_ == unit_of(cell);
  texts_.add(cell);
  if (std::ranges::any_of(cell, is_digit)) codes_.add(cell);
}

// Whether the numbers in a column that also has text are names like the rest, rather than values among stray cells.
bool ColumnSurvey::are_numbers_names() const {
  const int64_t texts = texts_.count(), cells = texts + numbers_.count();
  const bool are_whole = !has_point_fraction_ && !has_comma_fraction_ && !bad_number_;
  // In quotes, as R writes the levels of a factor: "4", "6", "rotary". A comma would have needed them anyway.
  if (is_quoted_text_ && !has_comma_ && (texts > 0 ? are_whole || numbers_.repeats() : are_whole && numbers_.repeats()))
    return true;
  if (texts < 2 || has_amounts()) return false;
  // Mostly text: f, r, 4.
  if (2 * texts >= cells && texts_.different() >= numbers_.different()) return true;
  // Too many spellings for markers: 250.8, V27, E909, ...
  if (texts_.different() > Tally::few && 100 * texts >= cells) return true;
  // Codes: 113803, PC 17599, A/5 21171; or 0, 1, 2, 3+.
  if (are_whole && 20 * codes_.count() >= cells && (codes_.different() > 1 || numbers_.repeats())) return true;
  // A few classes: 2, 4, more.
  return are_whole && 5 * texts >= cells && (numbers_.repeats() || texts_.different() > 3);
}

void ColumnSurvey::settle(bool quotes_mark_text) {
  is_quoted_text_ = quotes_mark_text && !has_bare_;
  if (is_named_text_) {
    is_text_ = has_quoted_ || has_bare_ || has_null_;
    return;
  }
  is_text_ = text_ && (numbers_.count() == 0 || are_numbers_names());
  if (is_text_) return;
  require(!bad_number_, bad_number_, " in column ", excerpt(name_), " is not a plain number; remove its format, ",
          "or list the column in the option text_columns or skip_columns");
  const Example& word = text_ ? text_ : truth_;
  require(!word || !number_, word, " is not a number, but ", number_.text, " at ", number_.place,
          " is; correct it, or use the option missing, or text_columns or skip_columns for column ", excerpt(name_),
          word.place < number_.place ? ", or skip_lines" : "", word.text.starts_with("\"#") ? ", or comments" : "");
}

void ColumnSurvey::refuse_amounts() const {
  require(!is_text_ || !has_amounts() || is_declared_text() || texts_.repeats(), text_,
          " may be an amount or a class name; remove the unit, or list column ", excerpt(name_),
          " in the option text_columns or skip_columns");
}

DType ColumnSurvey::dtype(char decimal) const {
  if (is_text()) return DType::i64;
  if (has_missing_ || has_null_ || has_infinity_) return DType::f64;
  if (truth_) return DType::boolean;
  return is_whole(decimal) ? DType::i64 : DType::f64;
}

}  // namespace kiln::detail::csv
