#pragma once

#include <optional>
#include <set>
#include <string>

#include "cell.h"
#include "kiln/dtype.h"
#include "records.h"

/// What a first pass over a table's cells learns, before any memory is given to their values.
namespace kiln::detail::csv {

/// The first cell of some kind, kept for a message.
struct Example {
  Place place;
  std::string text;

  explicit operator bool() const { return static_cast<bool>(place); }
  void keep_first(const Place& where, std::string_view cell);
  void keep_first(const Example& other);
};

/// line 3, column 2: "abc"
std::ostream& operator<<(std::ostream& out, const Example& example);

/// Settles the decimal mark: one of these sees each column, and those of the columns of numbers are merged.
class DecimalSurvey {
 public:
  void add(const CellReading& number, const Place& place, std::string_view cell);
  void merge(const DecimalSurvey& column);
  /// An error if a number contradicts the mark, or could be read in two ways and nothing says which.
  char mark(std::optional<char> given, char separator) const;

 private:
  Example needs_point_, needs_comma_;                      // 1.5 and 1,5
  Example either_point_, either_comma_;                    // 1.234 and 1,234
  Example beside_whole_;                                   // 1.200 in a column with 950
  bool has_sure_groups_ = false;                           // 1,234.5 or 1.234.567
  bool has_short_whole_ = false, has_long_whole_ = false;  // 950 and 1200
};

/// Counts cells, and how many of them differ for as long as those are few.
class Tally {
 public:
  static constexpr size_t few = 10;

  void add(std::string_view cell);
  bool has(std::string_view cell) const { return different_.contains(cell); }
  int64_t count() const { return count_; }
  /// At most `few` + 1.
  size_t different() const { return different_.size(); }
  /// Whether a few cells come again and again, as the names of classes do.
  bool repeats() const { return different() <= few && 2 * std::ssize(different_) <= count_; }

 private:
  int64_t count_ = 0;
  std::set<std::string, std::less<>> different_;
};

/// Settles one column's type.
class ColumnSurvey {
 public:
  ColumnSurvey(std::string name, bool is_named_text) : name_(std::move(name)), is_named_text_(is_named_text) {}

  void add(const Record& row, size_t index, const std::vector<std::string>& missing);
  /// Decides between text and numbers, after the last cell; an error if it is neither. Where the file has numbers
  /// without quotes, its writer meant the quotes to mark text.
  void settle(bool quotes_mark_text);
  /// An error if the column is text, but reads as amounts in one unit, such as "12 kg".
  void refuse_amounts() const;

  const std::string& name() const { return name_; }
  const DecimalSurvey& decimals() const { return decimals_; }
  bool is_text() const { return is_text_; }
  /// Whether the user or the file's quotes say that it is text.
  bool is_declared_text() const { return is_named_text_ || is_quoted_text_; }
  /// Whether it is text in quotes, among which a bare NA is a missing cell, as R writes it.
  bool is_missing_unless_quoted() const { return is_text_ && has_quoted_ && !has_bare_; }
  bool has_missing() const { return has_missing_ || (has_bare_null_ && is_missing_unless_quoted()); }
  /// Whether all its numbers are whole, and it has some.
  bool is_whole(char decimal) const { return number_ && !(decimal == '.' ? has_point_fraction_ : has_comma_fraction_); }
  DType dtype(char decimal) const;

 private:
  void add_text(std::string_view cell, const Place& place);
  bool has_amounts() const { return has_one_unit_ && texts_.different() > 1; }
  bool are_numbers_names() const;

  std::string name_;
  bool is_named_text_, is_quoted_text_ = false, is_text_ = false;
  DecimalSurvey decimals_;
  Example number_, bad_number_, truth_, text_;
  Tally numbers_;  // bad ones too
  Tally texts_;    // but for markers
  Tally codes_;    // the texts that hold a digit
  std::string unit_;
  bool has_one_unit_ = true;
  bool has_missing_ = false, has_null_ = false, has_bare_null_ = false, has_infinity_ = false;
  bool has_quoted_ = false, has_bare_ = false, has_comma_ = false;
  bool has_point_fraction_ = false, has_comma_fraction_ = false;
};

}  // namespace kiln::detail::csv
