#include "layout.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "cell.h"
#include "src/text.h"

namespace kiln::detail::csv {
namespace {

constexpr size_t most_title_rows = 30;

bool is_name(std::string_view cell, const io::TableOptions& options) {
  return read_cell(cell, options.missing).kind == CellKind::text && !is_filler(cell);
}

bool is_value(std::string_view cell, const io::TableOptions& options) {
  const CellKind kind = read_cell(cell, options.missing).kind;
  return kind != CellKind::text && kind != CellKind::missing && kind != CellKind::null;
}

// Reads the top of a table as a person would: text above a column of numbers is its name.
class LayoutFinder {
 public:
  LayoutFinder(const Sample& sample, const io::TableOptions& options)
      : sample_(sample), options_(options), rows_(sample.rows), width_(sample.width), is_numeric_(width_) {
    for (size_t column = 0; column < width_; ++column) {
      // Only what lies below a column's first value counts against it, since titles and its name lie above.
      int64_t values = 0, words = 0;
      for (const Record& row : rows_) {
        if (!row.fits(width_)) continue;
        if (is_value(row[column])) values += 1;
        if (values > 0 && is_word(row[column]) && !is_marker(row[column])) words += 1;
      }
      is_numeric_[column] = values > words && (words < 3 || values > 10 * words);
    }
  }

  Layout find() {
    Layout layout{sample_.separator, sample_.first_line, {}, is_numeric_};
    const auto pass = [&](size_t count) {
      if (count > 0) layout.first_line = rows_[count - 1].next_line();
      rows_ = rows_.subspan(count);
    };
    if (!options_.skip_lines) pass(count_titles());
    const std::optional<Record> commented = rows_.size() == sample_.rows.size() ? commented_header() : std::nullopt;
    const Record* header = nullptr;
    if (!rows_.empty() && starts_with_header(commented.has_value())) {
      header = &rows_.front();
      pass(1);
    } else if (commented) {
      header = &*commented;
      layout.first_line = header->next_line();
    }
    require(header != nullptr || !rows_.empty(), "the file holds no table");

    const bool lacks_corner = header != nullptr && is_short_header(*header);
    layout.names = names(header, lacks_corner);
    layout.has_header = header != nullptr;
    if (header != nullptr && !lacks_corner) layout.check(*header);
    for (const Record& row : rows_) {
      for (size_t i = 0; i < row.size() && !layout.has_bare_number; ++i)
        layout.has_bare_number = !row.is_quoted(i) && is_value(row[i]);
    }
    layout.has_index =
        options_.index_column.value_or(lacks_corner || (header != nullptr && has_unnamed_index(*header)));
    return layout;
  }

 private:
  // The first columns of numbers in which a row has text, and a number.
  struct Votes {
    Place for_header, for_data;
  };

  bool is_word(std::string_view cell) const { return is_name(cell, options_); }
  bool is_value(std::string_view cell) const { return csv::is_value(cell, options_); }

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
    if (row.size() + 1 != width_ || row.has_comment_mark()) return false;
    const std::span<const Record> below(&row + 1, rows_.data() + rows_.size());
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
    if (!row.fits(width_)) return row.filled_size() > 1 && is_short_header(row);
    const Votes votes = votes_of(row);
    return votes.for_header && !votes.for_data && 2 * (row.filled_size() + (row[0].empty() ? 1 : 0)) > width_;
  }

  // Any text above a header is a title. Where there is no header, only a line of one cell is.
  size_t count_titles() const {
    std::optional<size_t> header;
    for (size_t i = 0; i < std::min(rows_.size(), most_title_rows); ++i) {
      const Record& row = rows_[i];
      const bool is_set_apart = i > 0 && row.line() > rows_[i - 1].next_line();
      if (looks_like_header(row)) {
        if (!header || (is_set_apart && width_ > 1)) header = i;
      } else if (is_value(row[0]) || (row.fits(width_) && votes_of(row).for_data && 2 * row.filled_size() > width_)) {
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

  bool starts_with_header(bool has_commented_header) const {
    const Record& row = rows_.front();
    if (options_.header == false) return false;
    if (options_.header) {
      // Words in a comment split at spaces, or not at all, too easily to outweigh the option.
      return !has_commented_header || sample_.separator == ' ' || width_ == 1 || !row.fits(width_) ||
             votes_of(row).for_header || !votes_of(row).for_data;
    }
    if (!row.fits(width_)) {
      if (is_short_header(row)) return true;
      Layout{sample_.separator, 0, std::vector<std::string>(width_), {}}.check(row);
    }
    const Votes votes = votes_of(row);
    const FirstRow verdict = judge(row, votes, has_commented_header);
    const Place place = votes.for_header ? votes.for_header : votes.for_data ? votes.for_data : row.place(0);
    require(verdict != FirstRow::unsure, place, ": ", excerpt(row[place.column - 1]),
            " may be a column's name, but its line also reads as a row of values; set the option header to true or ",
            "false, or skip_lines if it is a title");
    return verdict == FirstRow::names;
  }

  // As R and save_table write a header. A comma would have needed the quotes anyway.
  bool is_quoted_above_bare_values(const Record& row, std::span<const Record> below) const {
    bool has_such_column = false;
    for (size_t i = 0; i < width_; ++i) {
      if (!row.is_quoted(i)) return false;
      const auto is_bare_value = [&](const Record& r) {
        return r.fits(width_) && !r.is_quoted(i) && (is_value(r[i]) || r[i] == "nan");
      };
      has_such_column |= (is_word(row[i]) || is_value(row[i])) && row[i].find(',') == std::string_view::npos &&
                         !below.empty() && std::ranges::all_of(below, is_bare_value);
    }
    return has_such_column;
  }

  FirstRow judge(const Record& row, const Votes& votes, bool has_commented_header) const {
    if (votes.for_header && !votes.for_data) return FirstRow::names;
    const std::span<const Record> below = rows_.subspan(1);
    if (is_quoted_above_bare_values(row, below)) return FirstRow::names;
    std::vector<size_t> numbered;
    bool has_word = false, has_number_above_text = false;
    for (size_t i = 0; i < width_; ++i) {
      has_word |= is_word(row[i]);
      if (!is_value(row[i])) continue;
      numbered.push_back(i);
      has_number_above_text |=
          !is_numeric_[i] && row[i] == std::to_string(i) &&
          std::ranges::none_of(below, [&](const Record& r) { return r.fits(width_) && is_value(r[i]); });
    }
    if (has_number_above_text && numbered.size() == width_) return FirstRow::names;  // 0, 1, 2, as pandas writes
    if (votes.for_data) {
      if (has_commented_header && !votes.for_header) return FirstRow::values;
      return judge_numbers(row, below, numbered, static_cast<bool>(votes.for_header));
    }
    if (!has_word) return FirstRow::values;  // all missing, or codes
    const FirstRow verdict = judge_texts(row, below);
    // Here the columns of numbers would have no names, or the table two headers.
    const bool is_odd = has_commented_header || std::count(is_numeric_.begin() + 1, is_numeric_.end(), true) > 0 ||
                        (is_numeric_[0] && !row[0].empty());
    return verdict == FirstRow::names && is_odd ? FirstRow::unsure : verdict;
  }

  // numpy.savetxt writes its header as a comment, but "# of rooms" and "# rooms" are names of a count.
  std::optional<Record> commented_header() const {
    if (!sample_.comment || options_.header == false) return std::nullopt;
    const Record rest = sample_.comment->without_mark(sample_.separator);
    if (!rest.fits(width_) || !rest.fault().empty() || (votes_of(rest).for_data && !options_.header))
      return std::nullopt;
    const bool may_count = is_numeric_[0] && rest[0].size() > 2 &&
                           std::ranges::none_of(rows_, [](const Record& row) { return is_fraction(row[0]); });
    const bool is_literal = !options_.comments && sample_.separator != ' ' && (*sample_.comment)[0].starts_with("# ") &&
                            (may_count || lower_case(rest[0]).starts_with("of "));
    return is_literal ? *sample_.comment : rest;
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

bool Layout::is_comment(const Record& row, const io::TableOptions& options) const {
  if (options.comments || !row[0].starts_with('#') || row.is_quoted(0)) return row.has_comment_mark();
  bool has_value = false, has_misplaced_word = false;
  for (size_t i = 1; i < std::min(row.size(), names.size()); ++i) {
    has_value |= is_numeric[i] && is_value(row[i], options);
    has_misplaced_word |= is_numeric[i] && is_name(row[i], options);
  }
  const bool fits = row.fits(names.size()) && row.fault().empty();
  // "#note" is a comment. "#f00,1,2" is a row, and so is one that has lost a cell.
  if (!row.has_comment_mark()) return !fits && row.fault().empty() && (!has_value || separator == ' ');
  const bool starts_with_prose =
      is_numeric[0] && (separator == ' ' || (!has_value && !is_value(row.without_mark(separator)[0], options)));
  require(!fits || has_misplaced_word || starts_with_prose, row.place(0), ": ", excerpt(row[0]),
          " may start a comment or a row; set the option comments to true or false");
  return true;
}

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
