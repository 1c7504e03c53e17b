#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kiln/io/table.h"
#include "records.h"

/// Finding where a table lies in its file: sample.cpp picks the separator, and layout.cpp the titles and the header.
namespace kiln::detail::csv {

/// A table's first records, as one separator splits them.
struct Sample {
  char separator;
  int64_t first_line;                  ///< Below the lines that are skipped.
  std::vector<Record> rows = {};       ///< Without those that are empty or start as a comment does.
  std::optional<Record> comment = {};  ///< The last of those above the rows.
  size_t width = 1;                    ///< The most common number of cells, less trailing separators.
};

/// The sample of the separator that the options or the file name, else of the one that splits it best.
Sample take_sample(InputFile& file, const io::TableOptions& options);

/// Whether a table's first row holds names, where no text stands above its numbers to say so.
enum class FirstRow { values, names, unsure };

/// For a first row with numbers in the columns `numbered`. `has_name` tells that it also has text above numbers.
FirstRow judge_numbers(const Record& first, std::span<const Record> below, const std::vector<size_t>& numbered,
                       bool has_name);

/// For a first row that has text only in columns of text.
FirstRow judge_texts(const Record& first, std::span<const Record> below);

/// Where a table's cells are in its file.
struct Layout {
  char separator;
  int64_t first_line;              ///< The first below any title and header.
  std::vector<std::string> names;  ///< One for each column of the file, all distinct.
  std::vector<bool> is_numeric;    ///< For each column, going by the first rows.
  bool has_header = false;
  bool has_index = false;        ///< The first column only labels the rows.
  bool has_bare_number = false;  ///< The first rows have a number without quotes.

  /// Whether a record below the header is a comment; an error if it may as well be a row.
  bool is_comment(const Record& row, const io::TableOptions& options) const;
  /// Fails unless the record is well formed and has a cell for each column.
  void check(const Record& row) const;
};

/// Finds the layout from the options and the file's first rows.
Layout find_layout(InputFile& file, const io::TableOptions& options);

}  // namespace kiln::detail::csv
