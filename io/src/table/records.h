#pragma once

#include <algorithm>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/io/table.h"
#include "lines.h"

namespace kiln::detail::csv {

/// A cell without the padding round it.
std::string_view trimmed(std::string_view text);

/// Where a cell starts. Both count from 1.
struct Place {
  int64_t line = 0;
  size_t column = 0;

  explicit operator bool() const { return line != 0; }
  auto operator<=>(const Place&) const = default;
};

/// "line 3, column 2"
std::ostream& operator<<(std::ostream& out, const Place& place);

/// One row of a table, split into cells that have lost their quotes and padding.
class Record {
 public:
  static constexpr size_t max_cells = 250'000;

  size_t size() const { return cells_.size(); }
  std::string_view operator[](size_t i) const { return text_of(cells_[i]); }
  bool is_quoted(size_t i) const { return cells_[i].is_quoted; }
  Place place(size_t i) const { return {line_ + cells_[i].lines_down, i + 1}; }
  int64_t line() const { return line_; }
  /// The line that follows it.
  int64_t next_line() const { return next_line_; }
  size_t bytes() const { return text_.size() + size(); }
  /// The number of cells whose text passes a test.
  template <class Test>
  size_t count(const Test& passes) const {
    return std::ranges::count_if(cells_, [&](const Cell& cell) { return passes(text_of(cell)); });
  }
  size_t filled_size() const {
    return size() - count([](std::string_view cell) { return cell.empty(); });
  }
  /// The number of cells, less the empty ones at the end.
  size_t used_size() const;
  /// Whether it has this many cells, but for trailing separators.
  bool fits(size_t width) const { return size() == width || (size() > width && used_size() <= width); }
  /// Whether it is a blank line, or nothing but separators. A lone "" is not: it is one missing cell.
  bool is_empty() const { return used_size() == 0 && fault_.empty() && !(size() == 1 && is_quoted(0)); }
  /// Whether it starts as a comment does: with "# " or "##", or as the option says. Its cells include that mark.
  bool has_comment_mark() const { return has_comment_mark_; }
  /// The cells that follow the comment's mark.
  Record without_mark(char separator) const;
  /// What is wrong with its quotes or its size, if anything. It is not thrown, since the separator may be a guess.
  const std::string& fault() const { return fault_; }

 private:
  friend class Records;

  struct Cell {
    uint32_t start, length, lines_down;
    bool is_quoted;
  };

  std::string_view text_of(const Cell& cell) const { return {text_.data() + cell.start, cell.length}; }

  std::string text_;
  std::vector<Cell> cells_;
  int64_t line_ = 0, next_line_ = 0;
  bool has_comment_mark_ = false;
  std::string fault_;
};

/// A file's records, with quotes as in RFC 4180.
class Records {
 public:
  /// A separator of ' ' stands for any run of spaces and tabs.
  Records(InputFile& file, const io::TableOptions& options, char separator, int64_t skip_lines);

  /// False at the end.
  bool next(Record& record);

 private:
  void split(Record& record);
  void append_quoted(Record& record);
  void skip_padding();
  std::string_view take_to_separator();

  Lines lines_;
  char separator_;
  std::optional<bool> comments_;
  std::string_view rest_;
};

}  // namespace kiln::detail::csv
