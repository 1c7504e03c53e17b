#include "layout.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "cell.h"
#include "sample.h"
#include "src/text.h"

namespace kiln::detail::csv {
namespace {

constexpr size_t most_title_rows = 30;

size_t filled_cells(const Record& row) {
  size_t count = 0;
  for (size_t i = 0; i < row.size(); ++i) count += row[i].empty() ? 0 : 1;
  return count;
}

// Whether `row` ends with "0", "1", ... from its cell `first` to the width: pandas's names for columns that have none.
bool counts_columns(const Record& row, size_t first, size_t width) {
  for (size_t i = first; i < width; ++i) {
    if (row[i] != std::to_string(i - first)) return false;
  }
  return first < width;
}

bool is_fraction(std::string_view cell) {
  const auto form = number_form(cell, '.') ? number_form(cell, '.') : number_form(cell, ',');
  return form && !form->is_whole;
}

// Reads the top of a table as a person would: text above a column of numbers is its name.
class LayoutFinder {
 public:
  LayoutFinder(const Sample& sample, const io::TableOptions& options)
      : sample_(sample), options_(options), rows_(sample.rows), width_(sample.width), is_numeric_(width_) {
    for (size_t column = 0; column < width_; ++column) {
      // Only what lies below a column's first value counts against it, since titles and its name lie above.
      int64_t lead = 0;
      for (const Record& row : rows_) {
        if (!row.fits(width_)) continue;
        if (is_value(row[column])) lead += 1;
        if (is_word(row[column]) && lead > 0) lead -= 1;
      }
      is_numeric_[column] = lead > 0;
    }
  }

  Layout find() {
    if (!options_.skip_lines) rows_ = rows_.subspan(count_titles());
    const Record* header = nullptr;
    if (!rows_.empty() && starts_with_header()) {
      header = &rows_.front();
      rows_ = rows_.subspan(1);
    } else if (!sample_.comments.empty() && options_.header != false && is_commented_header(sample_.comments.front())) {
      header = &sample_.comments.front();
    }
    require(header != nullptr || !rows_.empty(), "the file holds no table");

    const bool lacks_corner = header != nullptr && is_short_header(*header);
    Layout layout{sample_.separator, rows_.empty() ? INT64_MAX : rows_.front().line(), names(header, lacks_corner),
                  header != nullptr, false};
    if (header != nullptr && !lacks_corner) layout.check(*header);
    layout.has_index =
        options_.index_column.value_or(lacks_corner || (header != nullptr && has_unnamed_index(*header)));
    return layout;
  }

 private:
  // The first columns of numbers in which a row has text, and a number.
  struct Votes {
    Place for_header, for_data;
  };

  CellKind kind_of(std::string_view cell) const { return read_cell(cell, options_.missing).kind; }
  bool is_word(std::string_view cell) const { return kind_of(cell) == CellKind::text; }
  bool is_value(std::string_view cell) const {
    const CellKind kind = kind_of(cell);
    return kind != CellKind::text && kind != CellKind::missing && kind != CellKind::null;
  }

  Votes votes_of(const Record& row) const {
    Votes votes;
    for (size_t i = width_; i-- > 0;) {
      if (is_numeric_[i] && is_word(row[i])) votes.for_header = row.place(i);
      if (is_numeric_[i] && is_value(row[i])) votes.for_data = row.place(i);
    }
    return votes;
  }

  // R's write.table, and pandas's to_string, put no name above the rows' labels.
  bool is_short_header(const Record& row) const {
    if (row.size() + 1 != width_) return false;
    const std::span<const Record> below(&row + 1, row.is_comment() ? &row + 1 : rows_.data() + rows_.size());
    if (below.empty() || !below.front().fits(width_)) return false;
    if (options_.index_column || (row.is_quoted(0) && below.front().is_quoted(0) && width_ > 2)) {
      return options_.index_column.value_or(true);
    }
    if (sample_.separator != ' ' || below.size() < 2) return false;
    const size_t first = below.front()[0] == "0" ? 0 : 1;
    return std::ranges::all_of(below,
                               [&](const Record& r) { return r[0] == std::to_string(first + (&r - below.data())); });
  }

  bool looks_like_header(const Record& row) const {
    if (!row.fits(width_)) return filled_cells(row) > 1 && is_short_header(row);
    const Votes votes = votes_of(row);
    return votes.for_header && !votes.for_data && 2 * (filled_cells(row) + (row[0].empty() ? 1 : 0)) > width_;
  }

  // Any text above a header is a title. Where there is no header, only a line of one cell is.
  size_t count_titles() const {
    std::optional<size_t> header;
    for (size_t i = 0; i < std::min(rows_.size(), most_title_rows); ++i) {
      const Record& row = rows_[i];
      const bool is_set_apart = i > 0 && row.line() > rows_[i - 1].place(rows_[i - 1].size() - 1).line + 1;
      if (looks_like_header(row)) {
        if (!header || is_set_apart) header = i;
      } else if (is_value(row[0]) || (row.fits(width_) && votes_of(row).for_data && 2 * filled_cells(row) > width_)) {
        break;
      }
    }
    if (header) return *header;

    size_t titles = 0;
    const auto is_title = [&](const Record& row) {
      if (row.fits(width_)) return width_ > 2 && row.used_size() == 1 && is_numeric_[0] && is_word(row[0]);
      return (row.used_size() == 1 || row[0].starts_with('#')) && is_word(row[0]) && !is_short_header(row);
    };
    while (titles + 1 < rows_.size() && is_title(rows_[titles])) ++titles;
    if (titles > 0) refuse_one_column_of_decimal_commas(rows_.subspan(titles));
    return titles;
  }

  void refuse_one_column_of_decimal_commas(std::span<const Record> rows) const {
    if (sample_.separator != ',' || options_.separator || options_.decimal || width_ != 2) return;
    const auto joined = [](const Record& row) {
      return row.size() == 1 ? concat(row[0]) : concat(row[0], ',', row[1]);
    };
    require(!std::ranges::all_of(rows, [&](const Record& row) { return number_form(joined(row), ',').has_value(); }),
            rows.front().place(0), ": ", excerpt(joined(rows.front())),
            " is one number under a name, or two under a title; set the option decimal to ',' or '.'");
  }

  bool starts_with_header() const {
    if (options_.header) return *options_.header;
    const Record& row = rows_.front();
    if (!row.fits(width_)) {
      if (is_short_header(row)) return true;
      Layout{sample_.separator, 0, std::vector<std::string>(width_), false, false}.check(row);
    }
    if (row[0].empty() && counts_columns(row, 1, width_)) return true;
    const Votes votes = votes_of(row);
    if (votes.for_data && (votes.for_header || may_be_numbered_header(row))) {
      const Place place = votes.for_header ? votes.for_header : votes.for_data;
      fail(place, ": ", excerpt(row[place.column - 1]), " may be a column's name, but its line also reads as a row of ",
           "numbers; set the option header to true or false, or skip_lines if it is a title");
    }
    if (votes.for_data || votes.for_header) return static_cast<bool>(votes.for_header);
    return !repeats_below(row) && filled_cells(row) > 0 &&
           (sample_.comments.empty() || !is_commented_header(sample_.comments.front()));
  }

  // 0, 1, 2 above fractions, or years above what are not years.
  bool may_be_numbered_header(const Record& row) const {
    if (rows_.size() < 2 || !rows_[1].fits(width_)) return false;
    const auto is_year = [](std::string_view cell) {
      return cell.size() == 4 && cell >= "1800" && cell <= "2100" && std::ranges::all_of(cell, is_digit);
    };
    size_t numeric = 0;
    size_t years = 0;
    size_t fractions = 0;
    for (size_t i = 0; i < width_; ++i) {
      numeric += is_numeric_[i] ? 1 : 0;
      years += is_year(row[i]) && !is_year(rows_[1][i]) ? 1 : 0;
      fractions += is_fraction(rows_[1][i]) ? 1 : 0;
    }
    return numeric >= 2 && (years == numeric || (counts_columns(row, 0, width_) && fractions > 0));
  }

  // A class name comes again in its column; a column's name does not.
  bool repeats_below(const Record& first) const {
    return std::ranges::any_of(rows_.subspan(1), [&](const Record& row) {
      for (size_t i = 0; i < std::min(width_, row.size()); ++i) {
        if (!row[i].empty() && row[i] == first[i]) return true;
      }
      return false;
    });
  }

  // numpy.savetxt writes its header as a comment.
  bool is_commented_header(const Record& comment) const {
    return comment.fits(width_) && comment.fault().empty() && !votes_of(comment).for_data;
  }

  bool has_unnamed_index(const Record& header) const {
    return width_ > 1 && (header[0].empty() || header[0] == "Unnamed: 0") &&
           std::ranges::none_of(rows_, [](const Record& row) { return is_fraction(row[0]); });
  }

  // A repeated name gets a suffix, as in pandas: x, x.1, x.2.
  std::vector<std::string> names(const Record* header, bool lacks_corner) const {
    std::vector<std::string> names(width_);
    const size_t shift = lacks_corner ? 1 : 0;
    for (size_t i = 0; header != nullptr && i < std::min(header->size(), width_ - shift); ++i)
      names[i + shift] = (*header)[i];
    std::set<std::string> taken(names.begin(), names.end());
    std::map<std::string, size_t> uses, last_suffix;
    for (size_t i = 0; i < width_; ++i) {
      const bool is_given = !names[i].empty();
      const std::string base = is_given ? names[i] : std::to_string(i + 1);
      names[i] = base;
      if (is_given && uses[base]++ == 0) continue;
      while (!taken.insert(names[i]).second) names[i] = base + '.' + std::to_string(++last_suffix[base]);
    }
    return names;
  }

  const Sample& sample_;
  const io::TableOptions& options_;
  std::span<const Record> rows_;  // those that are not yet known to be a title or the header
  size_t width_;
  std::vector<bool> is_numeric_;
};

std::string describe(char separator) {
  if (separator == '\t') return "tabs";
  return separator == ' ' ? "spaces" : concat('\'', separator, '\'');
}

}  // namespace

void Layout::check(const Record& row) const {
  if (!row.fault().empty()) fail(row.fault());
  if (row.fits(names.size())) return;
  const bool is_short = row.size() < names.size();
  const Place place = is_short ? Place{row.place(row.size() - 1).line, row.size() + 1} : row.place(names.size());
  fail(place, ": split at ", describe(separator), ", the row has ", row.size(), row.size() == 1 ? " cell" : " cells",
       " but the table has ", names.size(), names.size() == 1 ? " column" : " columns",
       row.line() < first_line || first_line == 0 ? "; the options skip_lines and separator may settle it"
       : is_short ? "; the file may be cut; if a note starts here, set the option max_rows"
                  : "; a cell that holds the separator needs quotes");
}

Layout find_layout(InputFile& file, const io::TableOptions& options) {
  file.limit_growth();
  const Sample sample = take_sample(file, options);
  return LayoutFinder(sample, options).find();
}

}  // namespace kiln::detail::csv
