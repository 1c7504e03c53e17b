#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "cell.h"
#include "layout.h"
#include "src/text.h"

namespace kiln::detail::csv {
namespace {

std::string_view cell_at(const Record& row, size_t column) { return column < row.size() ? row[column] : ""; }

// NaN unless it is a number. The decimal mark is not settled yet, and either serves to compare rows.
double rough_value(std::string_view cell) {
  const char decimal = number_form(cell, '.') ? '.' : ',';
  return number_form(cell, decimal) ? real_value(cell, decimal).value_or(NAN) : NAN;
}

bool is_year(std::string_view cell) {
  return cell.size() == 4 && cell >= "1800" && cell <= "2100" && std::ranges::all_of(cell, is_digit);
}

bool counts_from(const Record& row, const std::vector<size_t>& columns, size_t start) {
  return std::ranges::all_of(columns, [&](size_t column) { return cell_at(row, column) == std::to_string(start++); });
}

bool comes_again(const Record& first, std::span<const Record> below, size_t column) {
  return !first[column].empty() &&
         std::ranges::any_of(below, [&](const Record& row) { return cell_at(row, column) == first[column]; });
}

// "img_012.png" gives "a_0.a".
std::string pattern_of(std::string_view cell) {
  std::string pattern;
  for (const char c : cell) {
    const char kind = is_digit(c) ? '0' : is_letter(c) ? 'a' : c;
    if (!pattern.ends_with(kind)) pattern += kind;
  }
  return pattern;
}

// The differences between neighbouring numbers of a row.
std::vector<double> steps_of(const Record& row, const std::vector<size_t>& columns) {
  std::vector<double> steps;
  for (size_t i = 1; i < columns.size(); ++i)
    steps.push_back(rough_value(cell_at(row, columns[i])) - rough_value(cell_at(row, columns[i - 1])));
  return steps;
}

bool is_ordered(const std::vector<double>& steps) {
  return std::ranges::all_of(steps, [&](double step) { return step * steps.front() > 0; });
}

// Whether a column holds classes, of which several come only once.
bool has_rare_classes(std::span<const Record> rows) {
  std::map<std::string_view, int> counts;
  for (const Record& row : rows) ++counts[row[0]];
  return counts.size() < rows.size() &&
         std::ranges::count_if(counts, [](const auto& entry) { return entry.second == 1; }) > 2;
}

// The numbers of a first row, beside those below them.
class NumberedRow {
 public:
  NumberedRow(const Record& first, std::span<const Record> below, const std::vector<size_t>& columns)
      : first_(first), below_(below), columns_(columns), count_(columns.size()), steps_(steps_of(first, columns)) {
    for (const size_t column : columns) {
      double least = INFINITY, most = -least;
      for (const Record& row : below) {
        const double value = rough_value(cell_at(row, column));
        if (std::isnan(value)) continue;
        numbers_ += 1;
        fractions_ += is_fraction(row[column]) ? 1 : 0;
        years_ += is_year(row[column]) ? 1 : 0;
        quoted_ += row.is_quoted(column) ? 1 : 0;
        least = std::min(least, value);
        most = std::max(most, value);
      }
      const double value = rough_value(first[column]), margin = 2 * (most - least);
      outliers_ += least < most && (value < least - margin || value > most + margin) ? 1 : 0;
    }
  }

  // R quotes names, and not numbers. A comma would have needed the quotes anyway.
  bool alone_is_quoted() const {
    return numbers_ > 0 && quoted_ == 0 &&
           all([&](size_t i) { return first_.is_quoted(i) && first_[i].find(',') == std::string_view::npos; });
  }

  bool alone_is_years() const {
    return count_ > 1 && is_ordered(steps_) && 2 * years_ < numbers_ &&
           all([&](size_t i) { return is_year(first_[i]); });
  }

  bool alone_is_whole() const {
    std::set<std::string_view> different;
    for (const size_t i : columns_) different.insert(first_[i]);
    return different.size() == count_ && 4 * fractions_ > 3 * numbers_ &&
           all([&](size_t i) { return !is_fraction(first_[i]); });
  }

  // Values count too: 0, 1, 2 above 3, 4, 5; 0, 1 among more of those; and 1, 2, 3 in every small example.
  bool alone_counts() const {
    const size_t start = counts_from(first_, columns_, 0) ? 0 : 1;
    if (below_.empty() || !counts_from(first_, columns_, start) ||
        counts_from(below_.front(), columns_, start + count_))
      return false;
    if (start == 1) return count_ > 3;
    return count_ > 2 || (count_ == 2 && all([&](size_t i) { return !comes_again(first_, below_, i); }));
  }

  // As the wavelengths above spectra. Each bound makes it unlikely that random values pass.
  bool is_a_scale() const {
    if (count_ < 3 || below_.empty() || !is_ordered(steps_)) return false;
    const bool is_even = std::ranges::count(steps_, steps_.front()) == std::ssize(steps_);
    if (2 * outliers_ > count_ && (is_even || below_.size() >= 8)) return true;
    return count_ >= 8 &&
           std::ranges::none_of(below_, [&](const Record& row) { return is_ordered(steps_of(row, columns_)); });
  }

  // Whether an empty corner stands above labels of the rows: none is missing, a fraction, or there twice.
  bool has_corner_above_labels() const {
    if (!first_[0].empty() || count_ < 2 || below_.empty() || !is_ordered(steps_)) return false;
    std::set<std::string_view> labels;
    return std::ranges::all_of(below_, [&](const Record& row) {
      return !row[0].empty() && !is_fraction(row[0]) && labels.insert(row[0]).second;
    });
  }

  bool has_text_that_is_not_below() const {
    for (size_t i = 0; i < first_.size(); ++i) {
      if (read_cell(first_[i], {}).kind == CellKind::text && !comes_again(first_, below_, i)) return true;
    }
    return false;
  }

  size_t numbers_below() const { return numbers_; }

 private:
  template <class Test>
  bool all(const Test& holds) const {
    return std::ranges::all_of(columns_, holds);
  }

  const Record& first_;
  std::span<const Record> below_;
  const std::vector<size_t>& columns_;
  size_t count_;
  std::vector<double> steps_;
  size_t numbers_ = 0, fractions_ = 0, years_ = 0, quoted_ = 0;  // of the cells below
  size_t outliers_ = 0;                                          // of its own, far from all in their column
};

}  // namespace

// One sign of a header makes the row ambiguous, and it takes two to settle it.
FirstRow judge_numbers(const Record& first, std::span<const Record> below, const std::vector<size_t>& numbered,
                       bool has_name) {
  const NumberedRow row(first, below, numbered);
  const bool is_several = numbered.size() > 1, has_corner = first[0].empty();
  // pandas calls columns 0, 1, 2, and leaves the corner above its index empty.
  const bool counts = counts_from(first, numbered, 0), are_years = row.alone_is_years(),
             is_whole = row.alone_is_whole();
  const bool is_named = has_name || (is_whole && row.has_text_that_is_not_below());
  if (row.alone_is_quoted() || (are_years && (is_named || has_corner)) ||
      (counts && ((is_several && is_named) || (has_corner && numbered.size() + 1 == first.used_size()))))
    return FirstRow::names;
  const bool is_odd = has_name || are_years || (is_whole && (counts || (is_several && row.numbers_below() > 2))) ||
                      row.alone_counts() || row.is_a_scale() || row.has_corner_above_labels();
  return is_odd ? FirstRow::unsure : FirstRow::values;
}

// A class name comes again in its column, and a column's name does not. Dates, codes and paths need not, but look
// alike.
FirstRow judge_texts(const Record& first, std::span<const Record> below) {
  FirstRow verdict = first.size() == 1 && has_rare_classes(below) ? FirstRow::unsure : FirstRow::names;
  for (size_t i = 0; i < first.size(); ++i) {
    if (comes_again(first, below, i)) return FirstRow::values;
    if (first[i].find_first_of("0123456789/@") == std::string_view::npos) continue;
    const std::string pattern = pattern_of(first[i]);
    if (std::ranges::any_of(below, [&](const Record& row) { return pattern_of(cell_at(row, i)) == pattern; }))
      verdict = FirstRow::unsure;
  }
  return verdict;
}

}  // namespace kiln::detail::csv
