#pragma once

#include <string>
#include <vector>

#include "kiln/io/table.h"
#include "records.h"

namespace kiln::detail::csv {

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
