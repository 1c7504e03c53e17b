#pragma once

#include <locale>

#include "formats.h"

namespace kiln::test {

using Texts = std::vector<std::string>;

inline io::Table table_of(const std::string& content, const io::TableOptions& options = {}) {
  return io::load_table(Folder().file(content), options);
}

// Such as "x=1.5 2|kind=a b", with a dash for a missing text.
inline std::string shown(const std::string& content, const io::TableOptions& options = {}) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out.precision(15);
  try {
    for (const io::Column& column : table_of(content, options).columns) {
      out << (out.tellp() > 0 ? "|" : "") << column.name;
      char gap = '=';
      for (const double value : column.values.to_vector<double>()) {
        out << std::exchange(gap, ' ');
        column.is_text() ? out << (value < 0 ? "-" : column.classes.at(static_cast<size_t>(value))) : out << value;
      }
    }
  } catch (const Error& error) {
    return error.what();
  }
  return out.str();
}

inline ::testing::AssertionResult stops(const std::string& content, std::initializer_list<std::string_view> mentions,
                                        const io::TableOptions& options = {}) {
  return fails_with([&] { table_of(content, options); }, mentions);
}

}  // namespace kiln::test
