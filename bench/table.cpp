#include "table.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

namespace bench {

std::string fixed(double value, int decimals) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << value;
  return text.str();
}

void append(std::string& list, const char* separator, const std::string& item) {
  list += list.empty() ? item : separator + item;
}

void print_table(std::ostream& out, const Table& rows, size_t numbers) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < (row.size() == 2 ? 1 : row.size()); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - std::min(widths[i], row[i].size()), ' ');
      append(line, "  ", i >= 1 && i <= numbers ? padding + row[i] : row[i] + padding);
    }
    out << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

}  // namespace bench
