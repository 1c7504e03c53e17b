#include "simulator/text.h"

#include <algorithm>
#include <iomanip>
#include <span>

namespace simulator {

std::string fixed(double value, int decimals) { return concat(std::fixed, std::setprecision(decimals), value); }

void print_rows(std::ostream& out, const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : std::span(rows).subspan(1)) {
    for (size_t i = 0; i < (row.size() == 2 ? 1 : row.size()); ++i) {
      if (row[i] != "-") widths[i] = std::max({widths[i], row[i].size(), rows[0][i].size()});
    }
  }
  const bool has_figures =
      std::ranges::any_of(widths.begin() + 1, widths.end(), [](size_t width) { return width > 0; });
  for (const Row& row : std::span(rows).subspan(has_figures ? 0 : 1)) {
    out << "  " << std::left << std::setw(static_cast<int>(widths[0])) << row[0] << std::right;
    if (row.size() == 2) out << "  " << row[1];
    for (size_t i = 1; row.size() > 2 && i < row.size(); ++i) {
      if (widths[i] > 0) out << std::setw(static_cast<int>(widths[i]) + 2) << row[i];
    }
    out << '\n';
  }
}

Row heading_of_counts(const std::string& first) {
  return {first,    "launches",  "requests", "sectors/load", "sectors/store", "KiB moved",
          "shared", "conflicts", "atomics",  "barriers",     "shuffles"};
}

Row row_of_counts(const std::string& name, const Counts& counts) {
  const auto unless_0 = [](int64_t count) { return count == 0 ? "-" : std::to_string(count); };
  const auto sectors = [](const GlobalTraffic& traffic) {
    return traffic.requests == 0 ? "-" : fixed(traffic.sectors_per_request(), 1);
  };
  const int64_t shared = counts.shared_loads.requests + counts.shared_stores.requests;
  return {name,
          std::to_string(counts.launches),
          std::to_string(counts.loads.requests + counts.stores.requests),
          sectors(counts.loads),
          sectors(counts.stores),
          fixed(static_cast<double>(counts.bytes_moved()) / 1024, 0),
          unless_0(shared),
          shared == 0 ? "-" : std::to_string(counts.bank_conflicts()),
          unless_0(counts.atomics),
          unless_0(counts.barriers),
          unless_0(counts.shuffles)};
}

}  // namespace simulator
