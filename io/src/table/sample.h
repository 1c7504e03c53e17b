#pragma once

#include <optional>
#include <vector>

#include "kiln/io/table.h"
#include "records.h"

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

}  // namespace kiln::detail::csv
