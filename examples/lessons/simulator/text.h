// Messages, and tables of counts.
#pragma once

#include <ostream>
#include <sstream>
#include <string>
#include <vector>

#include "simulator/counts.h"

namespace simulator {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

std::string fixed(double value, int decimals);

using Row = std::vector<std::string>;

/// The first row is the heading. A row of two cells is a name and a remark. A column of nothing but "-" is left out.
void print_rows(std::ostream& out, const std::vector<Row>& rows);

Row heading_of_counts(const std::string& first);
Row row_of_counts(const std::string& name, const Counts& counts);

}  // namespace simulator
